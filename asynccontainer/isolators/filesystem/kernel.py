"""The kernel's file systems inside a container, and the parts of them that are kept from it."""

import os
from dataclasses import replace
from typing import Final

from asynccontainer.isolators.cgroups.controls import HOST_MEMORY
from asynccontainer.runtime.plan import Mount
from asynccontainer.spec import Spec

# Paths that would reveal the host or other containers.
MASKED = (
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
)
# Paths through which a write would change the host.
READ_ONLY = (
    "/proc/bus",
    "/proc/driver",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
)

_INERT: Final = ("nosuid", "nodev", "noexec")
_ALWAYS = (
    Mount(target="/proc", type="proc", flags=_INERT),
    Mount(target="/dev", type="tmpfs", options={"mode": "755", "size": "64m"}, flags=["nosuid"]),
    Mount(target="/sys", type="sysfs", read_only=True, flags=_INERT),
    Mount(
        target="/dev/pts",
        type="devpts",
        options={"ptmxmode": "0666", "mode": "0620", "gid": "5"},
        flags=["nosuid", "noexec"],
    ),
)
_IPC_DIRECTORIES = ("/dev/mqueue", "/dev/shm")


def mounts(spec: Spec) -> list[Mount]:
    """The mounts that every container has."""
    found = [*_ALWAYS, *_ipc_mounts(spec)]
    if spec.privileged:
        found = [replace(each, read_only=False) for each in found]
    if spec.read_only:
        tmp = {"mode": "1777", "size": str(default_size(spec))}
        found.append(Mount(target="/tmp", type="tmpfs", options=tmp, flags=["nosuid", "nodev"]))
    return found


def tmpfs_mounts(spec: Spec) -> list[Mount]:
    """The mounts for the spec's `tmpfs`."""
    return [
        Mount(
            target=tmpfs.target,
            type="tmpfs",
            options={
                "size": str(tmpfs.size or default_size(spec)),
                "mode": tmpfs.mode,
                **{key: str(id) for key, id in (("uid", tmpfs.uid), ("gid", tmpfs.gid)) if id},
            },
            flags=("nosuid", "nodev") if tmpfs.exec else _INERT,
        )
        for tmpfs in spec.tmpfs
    ]


def _ipc_mounts(spec: Spec) -> list[Mount]:
    if spec.ipc == "host":
        shared = filter(os.path.isdir, _IPC_DIRECTORIES)
        return [Mount(target=path, source=path, flags=("nosuid", "nodev")) for path in shared]
    queues = Mount(target="/dev/mqueue", type="mqueue", flags=_INERT)
    if spec.resources.gpus and spec.resources.gpus.mps:  # An MPS client gets its daemon's /dev/shm.
        return [queues]
    shm = {"mode": "1777", "size": str(spec.resources.shm or default_size(spec))}
    return [queues, Mount(target="/dev/shm", type="tmpfs", options=shm, flags=_INERT)]


def default_size(spec: Spec) -> int:
    """The size of a tmpfs that states none."""
    return spec.resources.memory or HOST_MEMORY // 2
