"""Mounting a container's layers as one root."""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from asynccontainer.linux import mounts
from asynccontainer.linux.credentials import own_ids
from asynccontainer.runtime.steps import Failure, step

DIRECTORY = os.O_PATH | os.O_DIRECTORY


def mount_over(directory: str, layers: Sequence[str], volatile: bool) -> int:
    """Mount the layers and `directory`'s upper and work over `directory` itself."""
    with step("mount the overlay root", on_host=True):
        return mount_at(directory, open_layers(layers), *open_writable(directory), volatile)


def open_layers(layers: Sequence[str]) -> list[int]:
    """Open the layers, topmost first and each once: the kernel refuses a layer twice."""
    return [os.open(path, DIRECTORY) for path in dict.fromkeys(reversed(layers))]


def open_writable(directory: str) -> tuple[int, int]:
    """Open the overlay's upper and work directories."""
    if os.path.exists(f"{directory}/work/work"):  # They have been mounted before.
        forget_volatile_mount(directory)
    return os.open(f"{directory}/upper", DIRECTORY), os.open(f"{directory}/work", DIRECTORY)


def mount_at(target: str, lower: Sequence[int], upper: int, work: int, volatile: bool) -> int:
    """Mount an overlay of these descriptors at `target`, and open it."""
    # Named by descriptor, hundreds of layers fit in a page, and no path needs escaping.
    os.chdir("/proc/self/fd")
    options = f"lowerdir={':'.join(map(str, lower))},upperdir={upper},workdir={work}"
    if not own_ids().are_the_hosts:
        options += ",userxattr"
        _take_over_top_directories(lower[0], upper)
    try:
        # Volatile spares the sync of the whole file system that unmounting otherwise starts.
        mounts.mount_by_path("overlay", target, options + ",volatile" * volatile)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ELOOP):
            raise
        raise Failure(
            f"cannot mount the overlay root: {error.strerror}\nPut --state-dir on a local file "
            "system such as ext4 or XFS, outside the container's rootfs."
        ) from None
    root = os.open(target, DIRECTORY)
    # The mount succeeds even if the kernel cannot make its own directory in `work`.
    if os.fstatvfs(root).f_flag & os.ST_RDONLY:
        raise Failure(
            "the overlay root cannot be written to, as happens when the disk is full\n"
            "Free space in the state directory, for example with `asynccontainer prune`.",
            is_hosts=True,
        )
    return root


def forget_volatile_mount(directory: str) -> None:
    """Remove the mark of a volatile mount, for which the kernel would refuse the next."""
    mark = f"{directory}/work/work/incompat/volatile"
    with suppress(FileNotFoundError):
        os.unlink(f"{mark}/dirty")
    with suppress(FileNotFoundError):
        os.rmdir(mark)


def _take_over_top_directories(layer: int, upper: int) -> None:
    """Copy up the top directories of a rootfs with an unmapped owner, so /tmp can be written."""
    top = os.open(".", os.O_RDONLY, dir_fd=layer)
    if os.fstat(top).st_uid == 0:
        return
    for name in os.listdir(top):
        mode = os.lstat(name, dir_fd=top).st_mode
        if stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=upper)
                os.chmod(name, stat.S_IMODE(mode), dir_fd=upper)
