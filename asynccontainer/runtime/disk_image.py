"""Where a container's writable layer is, and mounting the disk image of one that has a cap.

Without a cap, `upper`, `work` and `sandbox` lie in the container's directory. With one, they lie
in an ext4 file system in the file `disk.img` there, which only root can open.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from asynccontainer.linux import loop, mounts
from asynccontainer.linux.descriptors import held
from asynccontainer.runtime.steps import Failure, step

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import IdMap

IMAGE = "disk.img"
# Where the image is mounted, in the container's directory and in private mount namespaces only.
MOUNT_POINT = "disk"
# In the image: files that give way to what mounting and starting need, once the layer is full.
RESERVE = "reserve"

_RESERVED_FILES, _RESERVED_FILE_SIZE = 32, 8192
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def open_upper(directory: str) -> int:
    """Open the upper directory of the container with that directory, capped or not, running or not.

    It blocks, and so may closing it. Reach the files through the descriptor, since they may have
    no path. A capped layer needs root's rights to open. Raises FileNotFoundError if there is none.
    """
    with held(open_storage(directory)) as storage:
        return os.open("upper", _DIRECTORY, dir_fd=storage)


def open_storage(directory: str) -> int:
    """Like `open_upper`, for the directory that holds `upper` and `sandbox`."""
    image = f"{directory}/{IMAGE}"
    return mount(image) if os.path.exists(image) else os.open(directory, _DIRECTORY)


def mount(image: str) -> int:
    """A mount of the image, attached nowhere. All mounts of one image share one file system."""
    device, path = loop.open_device(image)
    # Zeroing the inode tables would punch holes in the image, and give its space away.
    options = {"source": path, "noinit_itable": "", "errors": "remount-ro"}
    with held(device):
        return mounts.new_mount("ext4", options, ["nosuid", "nodev"])


def mount_of(directory: str) -> int:
    """Like `mount`, as a step of a launch. A container's device cgroup would forbid it."""
    with step("mount the disk image", on_host=True):
        return mount(f"{directory}/{IMAGE}")


class AttachedImage:
    """A mounted image at its `path` in our private namespace, with room to build the container."""

    def __init__(self, mount: int, directory: str, id_map: IdMap | None) -> None:
        self.path = f"{directory}/{MOUNT_POINT}"
        with step("mount the disk image", on_host=True):
            with held(os.open(self.path, os.O_PATH)) as target:
                mounts.attach(mount, target)
            self._reserve = os.open(RESERVE, _DIRECTORY, dir_fd=mount)
            if id_map:  # It is the member who refills it.
                os.fchown(self._reserve, id_map.uids[0][1], id_map.gids[0][1])
            if self._has_less_than(1):
                for name in os.listdir(self._reserve):
                    os.unlink(name, dir_fd=self._reserve)
            if self._has_less_than(1 / 4):
                raise Failure(
                    "its writable layer is too full to be mounted\nSave its files with "
                    "`asynccontainer commit`, and run that image with a larger resources.disk."
                )

    def refill_reserve(self) -> None:
        """Take back as much of the reserve as building the container has left."""
        with held(self._reserve), suppress(OSError):
            for name in map(str, range(_RESERVED_FILES)):
                flags = os.O_WRONLY | os.O_CREAT
                with held(os.open(name, flags, 0o600, dir_fd=self._reserve)) as file:
                    os.posix_fallocate(file, 0, _RESERVED_FILE_SIZE)

    def _has_less_than(self, part_of_reserve: float) -> bool:
        usage, files = os.fstatvfs(self._reserve), part_of_reserve * _RESERVED_FILES
        free = usage.f_bavail * usage.f_frsize
        return usage.f_favail < files or free < files * _RESERVED_FILE_SIZE
