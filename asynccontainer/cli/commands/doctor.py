"""`doctor`: checks of what this host can do. The engine's own errors give causes and remedies."""

import asyncio
import grp
import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import psutil

from asynccontainer.api import Containerizer, connect
from asynccontainer.auth.principal import find_member
from asynccontainer.auth.userns import remove_any_tree, user_namespace
from asynccontainer.cli import codes, host
from asynccontainer.cli.display import output, table, views
from asynccontainer.client.locator import Locator
from asynccontainer.client.state_directory import StateDirectory
from asynccontainer.errors import Error, LaunchError
from asynccontainer.gpu.discovery import discover
from asynccontainer.gpu.leases.directory import LeaseDirectory
from asynccontainer.isolators.network import firewalls, nft, subnets, usermode
from asynccontainer.isolators.network.endpoint import bridge_name
from asynccontainer.linux import kernel
from asynccontainer.linux.cgroups import can_filter_devices
from asynccontainer.settings import Settings
from asynccontainer.settings.places import LOCAL_STORAGE, SHARED_SOCKET
from asynccontainer.spec import GpuRequest

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


def doctor(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `doctor` command."""

    async def collect() -> list[Check]:
        return [check async for check in examine(settings)]

    checks = asyncio.run(collect())
    is_well = all(check.result != "failed" for check in checks)
    if arguments.json:
        output.write_json({"ok": is_well, "checks": [asdict(check) for check in checks]})
    else:
        rows: list[list[table.Cell]] = [
            [check.name, (check.result, _STYLES[check.result]), check.message] for check in checks
        ]
        table.show(["CHECK", "RESULT", "MESSAGE"], rows)
    return 0 if is_well else codes.FAILED


# Each probe asks for one thing more than this, so that one fault fails one check.
_BARE = {"command": "true", "seccomp": "unconfined"}
_FILTERED = {"command": "grep -q '^Seccomp:.2' /proc/self/status"}
_PROBES: list[tuple[str, dict[str, Any], str]] = [
    ("seccomp", _FILTERED, "ran one under the default filter, built by libseccomp"),
    *(
        (key, {**_BARE, "resources": {key: cap}}, f"ran one with resources.{key} capped")
        for key, cap in (("cpus", 0.5), ("memory", "64M"), ("pids", 32))
    ),
]


@dataclass(frozen=True)
class Check:
    """One line of `doctor`'s report."""

    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    message: str


async def examine(explicit: dict[str, str]) -> AsyncIterator[Check]:
    """Run the checks, with real containers in a scratch state directory."""
    if shortcoming := kernel.shortcoming(kernel.ENGINE_CALLS + kernel.CONTAINER_CALLS):
        yield _failed("kernel", shortcoming)
        return
    yield Check("kernel", "ok", f"Linux {os.uname().release}, with every system call needed")
    if socket := _roots_socket(explicit):
        async for check in _examine_shared(explicit, socket):
            yield check
        return
    if not explicit.keys() & {"socket", "state_dir"} and (closed := _check_closed_socket()):
        yield closed
    try:
        settings = host.agent_settings(explicit)
        gpus, has_gpus = await _check_gpus(settings)
    except Error as error:
        yield _failed("settings", error)
        return
    yield _check_cgroups()
    for check in (*_check_user(settings.state_dir), *_check_bridge(settings)):
        yield check
    try:
        with _beside(settings.state_dir) as scratch:
            # The environment is read again, and may name the real agent's socket and port.
            socket = StateDirectory(scratch).socket
            places = {"state_dir": scratch, "socket": socket, "metrics": "off"}
            async with Containerizer(**{**settings._explicit, **places}) as engine:
                basic = await _probe(
                    engine, "container", _BARE, "ran one, with its own root and namespaces"
                )
                yield basic
                for name, spec, success in _PROBES:
                    if basic.result == "ok":
                        yield await _probe(engine, name, spec, success)
                    else:
                        yield Check(name, "skipped", "no container runs")
                yield gpus
                if has_gpus and basic.result == "ok":
                    yield await _probe_gpu(engine)
    except (Error, OSError) as error:
        yield _failed("engine", error)
        yield gpus
    if has_gpus:
        yield _check_leases(settings.lease_dir)
    if "docker" in settings._explicit:
        yield await _check_docker(settings, has_gpus)


async def _check_docker(settings: Settings, has_gpus: bool) -> Check:
    from asynccontainer.backends.docker.readings import offer

    devices = (await discover(settings)).pool.devices if has_gpus else ()
    offered = await offer(settings, [device.uuid for device in devices if device.uuid])
    text = output.one_line(views.describe_offer(offered))
    if not offered["cpus"]:
        return Check("docker", "failed", text)
    return Check("docker", "warning" if offered["message"] else "ok", text)


def _roots_socket(explicit: dict[str, str]) -> str | None:
    """Where an ordinary user's commands go, if that is root's agent."""
    with suppress(Error, OSError):
        locator = Locator(explicit)
        if os.geteuid() != 0 and not locator.may_start_agent and os.stat(locator.path).st_uid == 0:
            return locator.path
    return None


def _check_closed_socket() -> Check | None:
    with suppress(OSError, KeyError):
        if os.geteuid() != 0:
            group = grp.getgrgid(os.stat(SHARED_SOCKET).st_gid).gr_name
            text = f"it serves the group {group}; have root add you, and log in again"
            return Check("shared agent", "warning", f"{text}. Until then you have your own agent")
    return None


async def _examine_shared(explicit: dict[str, str], socket: str) -> AsyncIterator[Check]:
    """A member's containers are root's agent's, so an engine of our own would prove nothing."""
    try:
        async with connect(**explicit) as engine:
            yield Check("shared agent", "ok", f"root's agent at {socket} serves you")
            yield _check_member_ids()
            success = "ran one with your rights, under the default filter"
            yield await _probe(engine, "container", _FILTERED, success)
            gpus = await engine.gpus()
            healthy = sum(gpu.healthy for gpu in gpus)
            text = f"{len(gpus)} in the shared pool, {healthy} healthy"
            yield Check("gpus", "ok" if 0 < healthy == len(gpus) else "warning", text)
    except Error as error:
        yield _failed("shared agent", error)


def _check_member_ids() -> Check:
    uid = os.geteuid()
    if find_member(uid, os.getegid(), ()).is_single:
        return _single_id()
    return Check("ids", "ok", f"uid {uid} is root inside, and has subordinate ids for other users")


def _single_id(fallback_cause: str | None = None) -> Check:
    remedy = fallback_cause or "have root add ranges to /etc/subuid and /etc/subgid"
    return Check("ids", "warning", f"uid {os.geteuid()} alone owns every file; {remedy}")


def _failed(name: str, cause: object) -> Check:
    return Check(name, "failed", output.one_line(str(cause)))


@contextmanager
def _beside(state_dir: Path) -> Iterator[str]:
    """A new directory on the state directory's file system, which decides whether overlays work."""
    if os.path.isdir(state_dir):
        is_own_volume = os.path.ismount(state_dir) or not os.access(state_dir.parent, os.W_OK)
        place = state_dir if is_own_volume else state_dir.parent
    else:
        place = next(filter(os.path.exists, (state_dir, *state_dir.parents)))
    try:
        scratch = tempfile.mkdtemp(prefix="asynccontainer-doctor-", dir=place)
    except OSError as error:
        raise Error(
            f"cannot write in {place}: {error.strerror}\nGive --state-dir a new one of your own"
        ) from None
    try:
        yield scratch
    finally:
        remove_any_tree(scratch)


def _check_cgroups() -> Check:
    kinds = {mount.fstype for mount in psutil.disk_partitions(all=True)}
    versions = [name for kind, name in (("cgroup", "v1"), ("cgroup2", "v2")) if kind in kinds]
    if not versions:
        return _failed("cgroups", "none is mounted; run `mount -t cgroup2 none /sys/fs/cgroup`")
    layout = "hybrid (v1 and v2)" if len(versions) == 2 else versions[0]
    return Check("cgroups", "ok", layout)


def _check_user(state_dir: Path) -> Iterator[Check]:
    """The checks of what differs without root."""
    if namespace := user_namespace():
        try:
            namespace.descriptor()
        except Error as error:
            yield _failed("ids", error)
            return
        if namespace.is_single:
            yield _single_id(namespace.fallback_cause)
        else:
            uids, gids = (
                ", ".join(f"{first}-{first + count - 1}" for _, first, count in ranges[1:])
                for ranges in (namespace.uids, namespace.gids)
            )
            text = f"uid {os.geteuid()} is root inside; subordinate uids {uids} and gids {gids}"
            yield Check("ids", "ok", text)
    if not can_filter_devices():
        text = "the device filter needs root, so other GPUs are absent and not denied"
        yield Check("devices", "warning", text)
    if str(state_dir.parent) in LOCAL_STORAGE:
        yield Check(
            "state",
            "warning",
            f"the host may delete unused files in {state_dir}, images included; give another "
            f"--state-dir, or have root put `x {state_dir}` in /etc/tmpfiles.d/asynccontainer.conf",
        )


def _check_bridge(settings: Settings) -> Iterator[Check]:
    """The bridge network's checks. They only read, since making a bridge would change the host."""
    name = "bridge"
    try:
        if user_namespace():
            yield Check(name, "ok", f"without root, through {usermode.find_program()}")
            return
        nft.run("", "list", "tables")
        yield Check(name, "ok", f"{nft.program()} works, and the kernel has nftables")
        name = "firewall"
        subnet = settings.bridge_subnet or subnets.FIRST_CHOICE
        found = firewalls.obstacles(firewalls.read(), bridge_name("0" * 8), subnet)
    except (Error, OSError) as error:
        yield Check(name, "warning", output.one_line(str(error)))
        return
    if found:
        yield Check(name, "warning", "for the bridge: " + ". Also, ".join(found))
    else:
        yield Check(name, "ok", "the host's rules let the bridge's traffic through")


async def _probe(engine: Containerizer, name: str, spec: dict[str, Any], success: str) -> Check:
    try:
        result = await engine.run({**spec, "timeout": 60, "queue_timeout": 0})
    except Error as error:
        resources = spec.get("resources", {})
        if "gpus" in resources:
            if isinstance(error, LaunchError) and all(
                gpu.containers or gpu.drained for gpu in await engine.gpus() if gpu.healthy
            ):
                return Check(name, "skipped", "every GPU is in use")
        elif resources and not can_filter_devices():
            # Many hosts delegate no cgroup, and their users can still run all that has no limit.
            return replace(_failed(name, error), result="warning")
        return _failed(name, error)
    if result.exit_code == 0:
        return Check(name, "ok", success)
    said = (result.stderr or result.stdout).decode(errors="replace").strip()[-300:]
    cause = result.status.message or said or "it said nothing"
    return _failed(name, f"`{spec['command']}` exited with {result.exit_code}: {cause}")


async def _probe_gpu(engine: Containerizer) -> Check:
    # Some hosts have the driver's libraries without its programs.
    script = "ls /dev/nvidia[0-9]* && if command -v nvidia-smi; then nvidia-smi -L; fi"
    spec = {**_BARE, "command": script, "resources": {"gpus": 1}}
    return await _probe(engine, "gpu container", spec, "ran one with a GPU and the driver volume")


async def _check_gpus(settings: Settings) -> tuple[Check, bool]:
    """The pool's check, and whether any of its GPUs can be granted."""
    if "gpu/nvidia" not in settings.isolation:
        return Check("gpus", "skipped", "--isolation leaves out gpu/nvidia"), False
    found = await discover(settings)
    devices = found.pool.devices
    try:
        found.pool.demand(GpuRequest())
    except Error as error:
        return Check("gpus", "warning", output.one_line(str(error))), False
    models = Counter(
        f"{device.name} ({table.size(device.memory)})" for device in devices if not device.problem
    )
    facts = [f"driver {found.version}", *(f"{count} x {name}" for name, count in models.items())]
    faults = [
        f"GPU {device.index} is unhealthy: {device.problem}" for device in devices if device.problem
    ]
    return Check("gpus", "warning" if faults else "ok", "; ".join(facts + faults)), True


def _check_leases(directory: Path) -> Check:
    try:
        with LeaseDirectory(directory).open_own():
            pass
    except Error as error:
        return _failed("leases", error)
    except OSError as error:
        return _failed("leases", f"{directory}: {error.strerror}; give another --lease-dir")
    if warning := host.unshared_leases(directory):
        return Check("leases", "warning", warning)
    return Check("leases", "ok", f"shared with every engine whose --lease-dir is {directory}")
