"""Making the disk image of a container with `resources.disk`. It gets its name once it is whole."""

import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import anyio.to_thread

from asynccontainer.errors import Error, HostError, NoSpaceError, write_failure
from asynccontainer.images import disk
from asynccontainer.isolators.filesystem.disk_cap import find_mkfs
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import remove_tree
from asynccontainer.runtime import disk_image
from asynccontainer.runtime.disk_image import IMAGE, MOUNT_POINT, RESERVE
from asynccontainer.spec.units import MIB, show_size

# What an image leaves free for the container's log and exit record.
_HEADROOM = 2 * MIB
# Smaller images have blocks of 1 KiB, whose journal can be a quarter the size.
_SMALL = 256 * MIB
_BYTES_PER_INODE = 8192

Fill = Callable[[Path], Awaitable[None]]


class DiskImages:
    """What makes the containers' disk images."""

    def __init__(self) -> None:
        # One at a time, or several would count on the same free space.
        self._allocating = anyio.CapacityLimiter(1)

    async def provide(self, directory: Path, size: int, fill: Fill | None) -> None:
        """Give a container's directory its image, unless it has one, or leave nothing of it.

        `fill` is given a path to the new file system, which root's other processes can open too.
        """
        image, draft = directory / IMAGE, directory / f"{IMAGE}{disk.DRAFT}"
        if image.exists():
            return
        try:
            await anyio.to_thread.run_sync(_make, draft, size, limiter=self._allocating)
            if fill:
                await _fill(draft, size, fill)
            await anyio.to_thread.run_sync(_publish, draft, image)
        except OSError as error:
            action = f"make a disk image of {show_size(size)} in {directory.parent}"
            raise write_failure(action, error) from None
        finally:
            with anyio.CancelScope(shield=True), suppress(OSError):
                await anyio.to_thread.run_sync(draft.unlink)


def _make(draft: Path, size: int) -> None:
    draft.parent.mkdir(0o700, exist_ok=True)
    draft.unlink(missing_ok=True)  # A new file, since a killed engine's mkfs may still be writing.
    disk.check_room(str(draft.parent), size + _HEADROOM)
    (draft.parent / MOUNT_POINT).mkdir(0o700, exist_ok=True)
    with held(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as file:
        os.posix_fallocate(file, 0, size)
        _format(file, size, draft.parent / f"{MOUNT_POINT}{disk.DRAFT}")
        os.posix_fallocate(file, 0, size)  # mkfs zeroes some blocks by punching holes.


def _format(file: int, size: int, template: Path) -> None:
    block = 1024 if size < _SMALL else 4096
    journal = min(max(size // 128, 1024 * block), 128 * MIB) // MIB
    command = [
        *(find_mkfs(), "-q", "-F", "-m", "0", "-d", str(template), "-O", "^resize_inode"),
        *("-b", str(block), "-I", "256", "-i", str(_BYTES_PER_INODE), "-J", f"size={journal}"),
        *("-E", "nodiscard,lazy_itable_init=1", f"/proc/self/fd/{file}"),
    ]
    try:
        template.mkdir(0o700, exist_ok=True)
        for name, mode in (("upper", 0o755), ("work", 0o700), (RESERVE, 0o700)):
            (template / name).mkdir(exist_ok=True)
            (template / name).chmod(mode)
        done = subprocess.run(command, input=b"", capture_output=True, pass_fds=[file], env={})
    finally:
        remove_tree(template)
    if done.returncode:
        cause = " ".join(os.fsdecode(done.stderr).split()) or f"status {done.returncode}"
        raise HostError(f"mkfs.ext4 failed: {cause}")


async def _fill(draft: Path, size: int, fill: Fill) -> None:
    async with _mounted(draft) as path:
        try:
            await fill(path)
        except NoSpaceError:  # The image has all of its space, so no wait would help.
            raise Error(
                f"its sandbox does not fit in its resources.disk of {show_size(size)}\n"
                "Give it a larger one."
            ) from None


@asynccontextmanager
async def _mounted(image: Path) -> AsyncIterator[Path]:
    mount = await anyio.to_thread.run_sync(disk_image.mount, str(image))
    try:
        yield Path(os.path.realpath("/proc/self"), "fd", str(mount))
        await anyio.to_thread.run_sync(_sync, mount)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(os.close, mount)


def _sync(mount: int) -> None:
    with held(os.open(".", os.O_RDONLY, dir_fd=mount)) as top:
        disk.sync_file_system(top)


def _publish(draft: Path, image: Path) -> None:
    with held(os.open(draft, os.O_RDONLY)) as file:
        os.fsync(file)
    draft.rename(image)
    for directory in (image.parent, image.parent.parent):
        disk.sync_directory(directory)
