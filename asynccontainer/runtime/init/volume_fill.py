"""Filling an empty volume with what the image has at its mount point.

Other containers may have the volume mounted, so it is filled in place. The copy is made in a draft
inside it, which is renamed once whole and then emptied into it. Whoever finds a draft starts again,
and whoever finds a whole copy finishes moving it. Those containers can also change the draft, so
no link in it is ever followed.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_in_root, open_plainly, remove_tree
from asynccontainer.runtime.steps import step

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import Mount

DRAFT, WHOLE = ".asynccontainer-draft", ".asynccontainer-whole"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ENTRY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
# The others speak to the host: its overlay, SELinux, IMA.
_ATTRIBUTES = ("user.", "security.capability", "system.posix_acl_")
# The volume's file system, such as NFS, or the user namespace cannot hold an owner or attribute.
_CANNOT_HOLD = (errno.EPERM, errno.EINVAL, errno.ENOTSUP)


def open_volume(mount: Mount) -> int:
    """Open a volume apart from its mount, which may be read-only."""
    with step(f"mount {mount.target}", on_host=True):
        return open_plainly(str(mount.source), os.O_PATH | os.O_DIRECTORY)


def fill(volume: int, root: int, mount: Mount) -> None:
    """Give the volume what `root` has at the mount's target, unless it has contents."""
    with step(f"fill the volume at {mount.target} from the image"):
        try:
            top = os.open(".", _DIRECTORY, dir_fd=volume)
        except PermissionError:  # It belongs to an id that this container lacks, so it is not new.
            return
        with held(top):
            names = set(os.listdir(top))
            if WHOLE not in names and names - {DRAFT}:
                return
            source = _open_source(root, mount)
            if source is None and not names:
                return
            fcntl.flock(top, fcntl.LOCK_EX)
            os.fchdir(top)
            remove_tree(f"./{DRAFT}")
            if source is not None and not os.listdir(top):
                _copy_whole(source, top)
            if WHOLE in os.listdir(top):
                _move_in(top)


def _open_source(root: int, mount: Mount) -> int | None:
    """The image's directory, unless it has nothing to give."""
    try:
        source = open_in_root(root, mount.target, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    found = os.fstat(source)
    # A bare mount point, such as /mnt, must not close a new volume to the container's user.
    is_plain = (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (0, 0, 0o755)
    if os.path.samestat(found, os.fstat(root)) or (is_plain and not os.listdir(source)):
        return None
    return source


def _copy_whole(source: int, top: int) -> None:
    os.mkdir(DRAFT, 0o700, dir_fd=top)
    try:
        with held(os.open(DRAFT, _DIRECTORY, dir_fd=top)) as draft:
            _Copy(draft).directory(source, draft, "")
            _copy_metadata(source, draft)
            if os.listdir(draft) and ctypes.CDLL(None, use_errno=True).syncfs(draft):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except BaseException:
        remove_tree(f"./{DRAFT}")
        raise
    os.rename(DRAFT, WHOLE, src_dir_fd=top, dst_dir_fd=top)


def _move_in(top: int) -> None:
    with held(os.open(WHOLE, _DIRECTORY, dir_fd=top)) as whole:
        found = os.fstat(whole)
        for name in {*os.listdir(whole)} - {*os.listdir(top)}:
            os.rename(name, name, src_dir_fd=whole, dst_dir_fd=top)
        _copy_metadata(whole, top)
    remove_tree(f"./{WHOLE}")
    _if_possible(lambda: os.utime(top, ns=(found.st_atime_ns, found.st_mtime_ns)))


class _Copy:
    """One copy of a tree, which keeps its hard links. Devices and sockets are left out."""

    def __init__(self, draft: int) -> None:
        self._draft = draft
        # For each file with several names, the directory and the name of its copy.
        self._copies: dict[tuple[int, int], tuple[str, str]] = {}

    def directory(self, source: int, target: int, path: str) -> None:
        for name in os.listdir(source):
            found = os.lstat(name, dir_fd=source)
            if first := self._copies.get((found.st_dev, found.st_ino)):
                with held(open_in_root(self._draft, first[0], links=False)) as there:
                    os.link(
                        first[1], name, src_dir_fd=there, dst_dir_fd=target, follow_symlinks=False
                    )
            elif stat.S_ISLNK(found.st_mode):
                _copy_symlink(source, target, name, found)
            elif stat.S_IFMT(found.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFIFO):
                with (
                    held(os.open(name, _ENTRY, dir_fd=source)) as original,
                    held(_create(target, name, found.st_mode)) as copy,
                ):
                    if stat.S_ISDIR(found.st_mode):
                        self.directory(original, copy, f"{path}/{name}")
                    elif stat.S_ISREG(found.st_mode):
                        _copy_data(original, copy, found.st_size)
                        if found.st_nlink > 1:
                            self._copies[found.st_dev, found.st_ino] = path, name
                    _copy_metadata(original, copy)


def _create(directory: int, name: str, mode: int) -> int:
    if stat.S_ISREG(mode):
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
    if stat.S_ISDIR(mode):
        os.mkdir(name, 0o700, dir_fd=directory)
        return os.open(name, _DIRECTORY, dir_fd=directory)
    os.mkfifo(name, 0o600, dir_fd=directory)
    return os.open(name, _ENTRY, dir_fd=directory)


def _copy_symlink(source: int, target: int, name: str, found: os.stat_result) -> None:
    os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
    owner, times = (found.st_uid, found.st_gid), (found.st_atime_ns, found.st_mtime_ns)
    _if_possible(lambda: os.chown(name, *owner, dir_fd=target, follow_symlinks=False))
    os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)


def _copy_data(source: int, target: int, size: int) -> None:
    """Holes stay holes."""
    end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(source, start, os.SEEK_HOLE)
        os.lseek(target, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(target, source, start, end - start)):
            start += sent
    os.ftruncate(target, size)


def _copy_metadata(source: int, target: int) -> None:
    found, names = os.fstat(source), []
    mode = stat.S_IMODE(found.st_mode)
    # The owner goes first, since changing it clears setuid and capabilities.
    if not _if_possible(lambda: os.fchown(target, found.st_uid, found.st_gid)):
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    _if_possible(lambda: os.fchmod(target, mode))
    with suppress(OSError):
        names = [name for name in os.listxattr(source) if name.startswith(_ATTRIBUTES)]
    for name in names:
        _copy_attribute(source, target, name)
    _if_possible(lambda: os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns)))


def _copy_attribute(source: int, target: int, name: str) -> None:
    _if_possible(lambda: os.setxattr(target, name, os.getxattr(source, name)))


def _if_possible(change: Callable[[], None]) -> bool:
    try:
        change()
    except OSError as error:
        if error.errno not in _CANNOT_HOLD:
            raise
        return False
    return True
