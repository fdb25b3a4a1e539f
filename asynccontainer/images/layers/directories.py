"""Reaching the directories of a layer by descriptor, with the layer's top as the root."""

import errno
import os
import stat
from collections.abc import Callable

from asynccontainer.images.layers import metadata, overlay
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_in_root

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_MAX_LINKS = 40


def open_child(directory: int, name: bytes) -> int:
    """Open a subdirectory, without following a link."""
    return os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)


def look(directory: int, name: bytes) -> os.stat_result | None:
    """An entry's `lstat`, or None if it is missing."""
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None


def ensure_child(directory: int, name: bytes) -> int:
    """Open the directory of that name, first making it in place of anything else."""
    try:
        os.mkdir(name, 0o700, dir_fd=directory)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
            os.unlink(name, dir_fd=directory)
            os.mkdir(name, 0o700, dir_fd=directory)
            with held(open_child(directory, name)) as child:
                overlay.make_opaque(child)  # What was here hid the layers below.
    return open_child(directory, name)


class Directories:
    """A layer's directories. It keeps one open, and restores the times that writing changes."""

    def __init__(self, root: int, on_implicit: Callable[[], None]) -> None:
        self._root = root
        self._on_implicit = on_implicit
        self._path: bytes | None = None
        self._current = -1
        self._times = (0, 0)

    def open(self, path: bytes) -> int:
        """A new descriptor of an existing directory."""
        return open_in_root(self._root, os.fsdecode(path), _DIRECTORY)

    def is_replaced(self, path: bytes) -> bool:
        """Whether the layer has something other than a directory at this path, or on the way."""
        try:
            os.close(open_in_root(self._root, os.fsdecode(path), _DIRECTORY, links=False))
        except OSError as error:
            return error.errno in (errno.ENOTDIR, errno.ELOOP)
        return False

    def enter(self, path: bytes) -> int:
        """The directory, made if missing. The descriptor is good until the next call."""
        if path != self._path:
            self.leave()
            try:
                self._current = self.open(path)
            except (FileNotFoundError, NotADirectoryError):
                self._current = self._make(path)
            self._path = path
            self._times = _times(self._current)
        return self._current

    def leave(self) -> None:
        """Close the current directory, and restore its times."""
        if self._path is not None:
            self._path = None
            with held(self._current):
                os.utime(self._current, ns=self._times)

    def _make(self, path: bytes) -> int:
        # The kernel follows no link and no ".." at the top here, so no step can leave the root.
        names = path.split(b"/")[::-1]
        here, links = os.dup(self._root), 0
        try:
            while names:
                name = names.pop()
                if name in (b"", b".") or (name == b".." and self._is_root(here)):
                    continue
                found = look(here, name)
                if found is None or overlay.is_whiteout(found):
                    beyond = self._make_implicit(here, name)
                elif stat.S_ISLNK(found.st_mode):
                    if (links := links + 1) > _MAX_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                    target = os.readlink(name, dir_fd=here)
                    names += target.split(b"/")[::-1]
                    beyond = os.dup(self._root if target.startswith(b"/") else here)
                else:
                    beyond = open_child(here, name)
                os.close(here)
                here = beyond
            return os.dup(here)
        finally:
            os.close(here)

    def _is_root(self, directory: int) -> bool:
        return os.path.sameopenfile(directory, self._root)

    def _make_implicit(self, parent: int, name: bytes) -> int:
        self._on_implicit()
        times = _times(parent)
        with held(ensure_child(parent, name)) as child:
            metadata.apply_to_implicit_directory(child)
            os.utime(parent, ns=times)
            return os.dup(child)


def _times(directory: int) -> tuple[int, int]:
    found = os.fstat(directory)
    return found.st_atime_ns, found.st_mtime_ns
