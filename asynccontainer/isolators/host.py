"""The isolator that refuses a container that this host cannot run, before it pulls or queues."""

import asyncio
import errno
import os
import tempfile
from pathlib import Path

from asynccontainer.auth.userns.helpers import run_probe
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

    async def check(self, workload: Workload) -> None:
        _check_room(self.host.settings.state_dir)
        if self._refused is not None and not self._obstacle(workload):
            return
        if not self._probe or self._probe.done():
            loop = asyncio.get_running_loop()
            self._probe = loop.run_in_executor(None, _refused_steps, self.host.folder)
        self._refused = await asyncio.shield(self._probe)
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


def _refused_steps(directory: Path) -> dict[str, int]:
    """The errno of each step that the host refuses."""
    if shortcoming := kernel.shortcoming(kernel.CONTAINER_CALLS):
        raise Error(shortcoming)
    output = run_probe(directory, _PROBE_SECONDS)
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
