"""Measuring an untrusted tree, which may be deep, huge, unreadable, or changing meanwhile."""

import errno
import os
import stat
import struct
import time
from typing import NamedTuple

from asynccontainer.linux.libc import syscall

_RESOLVE_NO_XDEV, _RESOLVE_NO_SYMLINKS = 0x01, 0x04
_STEP = struct.pack(
    "3Q", os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC, 0, _RESOLVE_NO_XDEV | _RESOLVE_NO_SYMLINKS
)
# These mean that the directory has gone, or that something else has taken its place.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EXDEV)
# Bounds on memory: the files with hard links that are remembered, and the directories' names.
_MOST_LINKED = _MOST_NAMES = 2_000_000


class Size(NamedTuple):
    """The bytes that a tree takes on disk. Unless it `is_complete`, that is a lower bound."""

    bytes: int
    is_complete: bool = True


class _Level(NamedTuple):
    name: str
    inode: int
    # The subdirectories that are yet to be entered.
    pending: list[str]


def measure(top: int, seconds: float, linked: set[tuple[int, int]] | None = None) -> Size:
    """The size of an open directory. It follows no link, enters no mount, and holds 3 descriptors.

    Files with several links count once, over all calls that are given the same `linked`.
    """
    return _Walk(top, time.monotonic() + seconds, set() if linked is None else linked).run()


class _Walk:
    def __init__(self, top: int, deadline: float, linked: set[tuple[int, int]]) -> None:
        self._top, self._deadline, self._linked = top, deadline, linked
        self._levels: list[_Level] = []
        self._bytes = self._names = 0
        self._is_complete = True
        self._here = os.dup(top)

    def run(self) -> Size:
        try:
            self._enter(".")
            while self._levels and self._has_time():
                if pending := self._levels[-1].pending:
                    self._enter(pending.pop())
                else:
                    self._leave()
        finally:
            os.close(self._here)
        return Size(self._bytes, self._is_complete)

    def _enter(self, name: str) -> None:
        try:
            self._step(name)
        except OSError as error:
            self._is_complete &= error.errno in _GONE
            self._names -= 1
            return
        found = os.fstat(self._here)
        self._bytes += found.st_blocks * 512
        self._levels.append(_Level(name, found.st_ino, []))
        try:
            with os.scandir(self._here) as entries:
                for entry in entries:
                    if not self._has_time():
                        break
                    self._count(entry)
        except OSError as error:
            self._is_complete &= error.errno in _GONE

    def _count(self, entry: os.DirEntry[str]) -> None:
        try:
            found = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return
        key = found.st_dev, found.st_ino
        if stat.S_ISDIR(found.st_mode):
            if self._names < _MOST_NAMES:
                self._names += 1
                self._levels[-1].pending.append(entry.name)
            else:
                self._is_complete = False
        elif found.st_nlink < 2:
            self._bytes += found.st_blocks * 512
        elif key not in self._linked:
            if len(self._linked) < _MOST_LINKED:
                self._linked.add(key)
                self._bytes += found.st_blocks * 512
            else:
                self._bytes += found.st_blocks * 512 // found.st_nlink

    def _leave(self) -> None:
        self._levels.pop()
        self._names -= 1
        if self._levels and not self._steps_to("..", self._levels[-1].inode):
            self._find_way_back()

    def _find_way_back(self) -> None:
        """A directory was moved while we were in it, so go down again from the top."""
        os.dup2(self._top, self._here, inheritable=False)
        for depth, level in enumerate(self._levels[1:], 1):
            if not self._steps_to(level.name, level.inode):
                self._is_complete &= not any(each.pending for each in self._levels[depth:])
                del self._levels[depth:]
                return

    def _steps_to(self, name: str, inode: int) -> bool:
        """Enter that directory, but only if it is the expected one."""
        try:
            beyond = syscall("openat2", self._here, name, _STEP, len(_STEP))
        except OSError:
            return False
        if is_expected := os.fstat(beyond).st_ino == inode:
            self._here, beyond = beyond, self._here
        os.close(beyond)
        return is_expected

    def _step(self, name: str) -> None:
        beyond = syscall("openat2", self._here, name, _STEP, len(_STEP))
        os.close(self._here)
        self._here = beyond

    def _has_time(self) -> bool:
        has_time = time.monotonic() < self._deadline
        self._is_complete &= has_time
        return has_time
