"""Opening, creating and deleting paths in an untrusted tree, without being led out of it."""

import errno
import os
import stat
import struct
from contextlib import suppress

from asynccontainer.linux.descriptors import held
from asynccontainer.linux.libc import syscall

_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_IN_ROOT = 0x10
_MAX_LINKS = 40


def open_in_root(root: int, path: str, flags: int = os.O_PATH, *, links: bool = True) -> int:
    """Open a path as if `root` were the root. Without `links`, a symlink on the way is ELOOP."""
    resolve = _RESOLVE_IN_ROOT | (_RESOLVE_NO_MAGICLINKS if links else _RESOLVE_NO_SYMLINKS)
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, resolve)
    for _ in range(64):
        try:
            return syscall("openat2", root, path or "/", how, len(how), about=path)
        except BlockingIOError:  # A rename or mount anywhere on the host raced with a "..".
            continue
    raise OSError(errno.EAGAIN, "openat2: the path keeps changing", path)


def open_plainly(path: str, flags: int = os.O_RDONLY) -> int:
    """Open an absolute path of the host, but not by way of /proc's links to open files."""
    with held(os.open("/", os.O_PATH)) as root:
        return open_in_root(root, path, flags)


def make_in_root(root: int, path: str, *, directory: bool = True, links: int = _MAX_LINKS) -> int:
    """Open the path, first creating it (a directory or empty file) and its parents if missing."""
    try:
        return open_in_root(root, path)
    except FileNotFoundError:
        parent_path, name = os.path.split(path.rstrip("/"))
        if not name:
            raise
    parent = make_in_root(root, parent_path, links=links)
    try:
        if directory:
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            os.mknod(name, stat.S_IFREG | 0o644, dir_fd=parent)
    except FileExistsError:
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            if not links:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path) from None
            target = os.path.join(parent_path, os.readlink(name, dir_fd=parent))
            return make_in_root(root, target, directory=directory, links=links - 1)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(parent)
    return open_in_root(root, path)


def read_in_root(root: int, path: str, limit: int) -> bytes:
    """Up to `limit` bytes of a regular file. Anything else, such as a FIFO, reads as empty."""
    try:
        file = open_in_root(root, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    with held(file):
        found = os.fstat(file)
        return os.read(file, min(found.st_size, limit)) if stat.S_ISREG(found.st_mode) else b""


_RESOLVE_NO_XDEV = 0x01
_STEP = struct.pack(
    "3Q", os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC, 0, _RESOLVE_NO_XDEV | _RESOLVE_NO_SYMLINKS
)


def remove_tree(path: str | os.PathLike[str]) -> None:
    """Remove a file or directory, if it exists, following no link and entering no mount.

    It holds one descriptor, whatever the depth. It fails with EBUSY if a directory is moved
    from under it, since the way back up would then lead out of the tree.
    """
    parent, name = os.path.split(os.fspath(path))
    try:
        here = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    try:
        # For each level, the names still to remove. The last is the one being worked on.
        levels = [[name]]
        way_back: list[os.stat_result] = []
        while levels[0]:
            names = levels[-1]
            if not names:
                here = _step(here, "..")
                if not os.path.samestat(os.fstat(here), way_back.pop()):
                    raise OSError(errno.EBUSY, "a directory was moved meanwhile", os.fspath(path))
                levels.pop()
                with suppress(FileNotFoundError):
                    os.rmdir(levels[-1].pop(), dir_fd=here)
            elif _remove_leaf(here, names[-1]):
                names.pop()
            else:
                way_back.append(os.fstat(here))
                here = _step(here, names[-1])
                levels.append(os.listdir(here))
    finally:
        os.close(here)


def _step(directory: int, name: str) -> int:
    try:
        beyond = syscall("openat2", directory, name, _STEP, len(_STEP), about=name)
    except PermissionError:  # An overlay makes its work directories with no mode at all.
        os.chmod(name, 0o700, dir_fd=directory)
        beyond = syscall("openat2", directory, name, _STEP, len(_STEP), about=name)
    os.close(directory)
    return beyond


def _remove_leaf(directory: int, name: str) -> bool:
    """Remove a file or an empty directory; False for a directory that has entries."""
    try:
        try:
            os.unlink(name, dir_fd=directory)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=directory)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            return False
        if error.errno != errno.ENOENT:
            raise
    return True
