"""The devices of a privileged container: all of the host's, except NVIDIA's GPUs."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asynccontainer.gpu.driver.nodes import is_gpu_node
from asynccontainer.runtime.plan import DeviceRule, Node

# The container has its own of these.
_OWN = ("/dev/console", "/dev/mqueue", "/dev/ptmx", "/dev/pts", "/dev/shm")
# The GPUs of every maker share this major, so its devices are allowed one by one.
_DRM_MAJOR = 226


def nodes(directory: str = "/dev") -> Iterator[Node]:
    """The device nodes in and beneath a directory of the host."""
    for name in sorted(os.listdir(directory)):
        if (path := f"{directory}/{name}") in _OWN:
            continue
        with suppress(FileNotFoundError, PermissionError):  # It has gone, or is a user's mount.
            found = os.lstat(path)
            major, minor = os.major(found.st_rdev), os.minor(found.st_rdev)
            is_block = stat.S_ISBLK(found.st_mode)
            if stat.S_ISDIR(found.st_mode):
                yield from nodes(path)
            elif is_block or (stat.S_ISCHR(found.st_mode) and not is_gpu_node(major, minor)):
                yield copy_of(path, found, path)


def copy_of(source: str, found: os.stat_result, target: str) -> Node:
    """A node at `target` like the host's device node `source`, whose status is `found`."""
    return Node(
        path=target,
        major=os.major(found.st_rdev),
        minor=os.minor(found.st_rdev),
        kind="b" if stat.S_ISBLK(found.st_mode) else "c",
        mode=stat.S_IMODE(found.st_mode),
        uid=found.st_uid,
        gid=found.st_gid,
        source=source,
    )


def rules() -> list[DeviceRule]:
    """Access to every loaded driver's devices, such as a loop device that is made later.

    Other GPUs stay denied, because NVIDIA's libraries make the nodes that they miss.
    """
    characters, blocks = (
        sorted({int(line.split()[0]) for line in section.splitlines()[1:]})
        for section in Path("/proc/devices").read_text().split("\n\n")
    )
    allowed = [each for each in characters if each != _DRM_MAJOR and not is_gpu_node(each, 0)]
    return [DeviceRule(major=each) for each in allowed] + [
        DeviceRule(major=each, kind="b") for each in blocks
    ]
