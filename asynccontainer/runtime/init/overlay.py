"""Mounting a container's layers as one root."""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from asynccontainer.linux import mounts
from asynccontainer.linux.credentials import own_ids
from asynccontainer.runtime.steps import Failure, step

FOLDER = os.O_PATH | os.O_DIRECTORY


def mount_over(folder: str, layers: Sequence[str], volatile: bool) -> int:
    """Mount the layers and `folder`'s upper and work over `folder` itself."""
    with step("mount the overlay root", on_host=True):
        return mount_at(folder, open_layers(layers), *open_writable(folder), volatile)


def open_layers(layers: Sequence[str]) -> list[int]:
    """Topmost first. The kernel refuses a layer twice, and its topmost copy hides the others."""
    return [os.open(path, FOLDER) for path in dict.fromkeys(reversed(layers))]


def open_writable(folder: str) -> tuple[int, int]:
    return os.open(f"{folder}/upper", FOLDER), os.open(f"{folder}/work", FOLDER)


def mount_at(target: str, lower: Sequence[int], upper: int, work: int, volatile: bool) -> int:
    # Named by descriptor, hundreds of layers fit in a page, and no path needs escaping.
    os.chdir("/proc/self/fd")
    options = f"lowerdir={':'.join(map(str, lower))},upperdir={upper},workdir={work}"
    if not own_ids().are_the_hosts:
        options += ",userxattr"
        _take_over_top_folders(lower[0], upper)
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
    root = os.open(target, FOLDER)
    # The mount succeeds even if the kernel cannot make its own folder in `work`.
    if os.fstatvfs(root).f_flag & os.ST_RDONLY:
        raise Failure(
            "the overlay root cannot be written to, as happens when the disk is full\n"
            "Free space in the state directory, for example with `asynccontainer prune`.",
            is_hosts=True,
        )
    return root


def forget_volatile_mount(folder: str) -> None:
    """A volatile mount leaves this mark, and the kernel then refuses the next."""
    mark = f"{folder}/work/work/incompat/volatile"
    with suppress(FileNotFoundError):
        os.unlink(f"{mark}/dirty")
    with suppress(FileNotFoundError):
        os.rmdir(mark)


def _take_over_top_folders(layer: int, upper: int) -> None:
    """A rootfs may belong to an id that does not exist here, and /etc and /tmp must be writable."""
    top = os.open(".", os.O_RDONLY, dir_fd=layer)
    if os.fstat(top).st_uid == 0:
        return
    for name in os.listdir(top):
        mode = os.lstat(name, dir_fd=top).st_mode
        if stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=upper)
                os.chmod(name, stat.S_IMODE(mode), dir_fd=upper)
