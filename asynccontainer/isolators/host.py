"""The isolator that refuses a container that this host cannot run, before it pulls or queues."""

import asyncio
import errno
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from asynccontainer.auth.userns.helpers import start_probe
from asynccontainer.errors import Error, write_failure
from asynccontainer.isolators.base import Host, Isolator, Workload
from asynccontainer.linux import kernel
from asynccontainer.settings.places import file_system

_PROBE_SECONDS = 20
# About what a container's directories, exit record and generated files take.
_LAUNCH_BYTES, _LAUNCH_INODES = 256 << 10, 32
# These errors are transient, and the launch itself then says what ran out.
_SHORTAGES = (errno.ENOMEM, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EFBIG)


class HostIsolator(Isolator):
    """Probes the host once for each engine, and again only while it refuses what is asked."""

    name = "host"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._refused: dict[str, int] | None = None
        self._probe: asyncio.Future[dict[str, int]] | None = None
        self._early: asyncio.Future[dict[str, int]] | None = None

    def probe_early(self, process: subprocess.Popen[bytes] | None) -> None:
        """Probe before any container asks. What is refused now is probed again for the first."""
        self._early = self._begin_probe(process)

    def _begin_probe(
        self, process: subprocess.Popen[bytes] | None = None
    ) -> asyncio.Future[dict[str, int]]:
        loop = asyncio.get_running_loop()
        self._probe = loop.run_in_executor(None, _run_probe, self.host.folder, process)
        return self._probe

    async def check(self, workload: Workload) -> None:
        _check_room(self.host.settings.state_dir)
        if self._early:
            with suppress(Error):
                self._refused = await asyncio.shield(self._early)
            self._early = None
        if self._refused is not None and not self._obstacle(workload):
            return
        probe = self._probe if self._probe and not self._probe.done() else self._begin_probe()
        self._refused = await asyncio.shield(probe)
        if obstacle := self._obstacle(workload):
            raise Error(obstacle)

    async def close(self) -> None:
        if self._probe:  # Its caller may have been cancelled, and it writes in the state directory.
            await asyncio.gather(self._probe, return_exceptions=True)

    def _obstacle(self, workload: Workload) -> str | None:
        for step, code in (self._refused or {}).items():
            if step == "overlay":
                return _no_overlay(self.host.settings.state_dir, code)
            if step == "proc":
                return (
                    f"cannot mount /proc: {os.strerror(code)}\nIf a container or a service hides "
                    "parts of this one, run outside it; under Docker, with --privileged."
                )
            if step != "net" or workload.spec.network != "host":
                return _no_namespace(step, code)
        return None


def _check_room(state_dir: Path) -> None:
    """Refuse a full disk. Only a write tells whether reserved blocks are ours to use."""
    space = os.statvfs(state_dir)
    has_inodes = space.f_favail > _LAUNCH_INODES or not space.f_files
    if space.f_bavail * space.f_frsize < _LAUNCH_BYTES or not has_inodes:
        try:
            with tempfile.TemporaryFile(dir=state_dir) as file:
                os.posix_fallocate(file.fileno(), 0, _LAUNCH_BYTES)
        except OSError as error:
            raise write_failure(f"write to {state_dir}", error) from None


def _run_probe(directory: Path, process: subprocess.Popen[bytes] | None) -> dict[str, int]:
    """The errno of each step that the host refuses."""
    if shortcoming := kernel.shortcoming(kernel.CONTAINER_CALLS):
        raise Error(shortcoming)
    if not (process := process or start_probe()):
        return {}
    with process:
        try:
            output = process.communicate(os.fsencode(directory), _PROBE_SECONDS)[0].decode()
        except (OSError, subprocess.TimeoutExpired):
            process.kill()
            return {}
    refused = {step: int(code) for step, code in map(str.split, output.splitlines())}
    if refused.get("overlay") == errno.ENOSPC:
        del refused["overlay"]
    return {step: code for step, code in refused.items() if code not in _SHORTAGES}


def _no_namespace(kind: str, code: int) -> str:
    remedy = "Run with CAP_SYS_ADMIN and no filter on namespaces; under Docker, with --privileged"
    if code == errno.ENOSPC:
        limit = f"user.max_{'mnt' if kind == 'mount' else kind}_namespaces"
        remedy = f"Have root run `sysctl -w {limit}=15000`"
    elif code == errno.EINVAL:
        remedy = "Boot a kernel that has them, and run outside any chroot"
    cause = "the host's limit is reached" if code == errno.ENOSPC else os.strerror(code)
    other = ', or set "network": "host"' if kind == "net" else ""
    return f"cannot create {kind} namespaces: {cause}\n{remedy}{other}."


def _no_overlay(state_dir: Path, code: int) -> str:
    if code == errno.ENODEV:
        return "this kernel has no overlay file system\nHave root run `modprobe overlay`."
    kind = file_system(str(state_dir))
    remedy = "Put --state-dir on a local file system such as ext4, XFS or Btrfs."
    if kind == "overlay":
        remedy = "Put --state-dir on a volume, or on another ext4, XFS or Btrfs file system."
    elif code in (errno.EPERM, errno.EACCES):
        remedy = "Allow the mount in AppArmor or SELinux, or put --state-dir on ext4, XFS or Btrfs."
    return (
        f"the state directory {state_dir} (on {kind}) cannot hold an overlay: "
        f"{os.strerror(code)}\n{remedy}"
    )
