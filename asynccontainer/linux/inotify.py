"""Being told when the entries of a directory change."""

import os
import struct

from asynccontainer.linux.libc import syscall

_CLOSE_WRITE = 0x008
_MOVED_FROM = 0x040
_MOVED_TO = 0x080
_DELETE = 0x200
_DELETE_SELF = 0x400
_MOVE_SELF = 0x800
_CHANGES = _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _DELETE | _DELETE_SELF | _MOVE_SELF
_EVENT = struct.Struct("iIII")


def open_watcher() -> int:
    """A descriptor that is readable while there are changes to read."""
    return syscall("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def watch_directory(watcher: int, path: str) -> None:
    """Report files that are written, renamed or removed there. Safe twice."""
    syscall("inotify_add_watch", watcher, path, _CHANGES, about=path)


def read_changes(watcher: int) -> set[str]:
    """The names that changed. An empty name is the directory itself, or stands for lost events."""
    try:
        events = os.read(watcher, 1 << 16)
    except BlockingIOError:
        return set()
    names, offset = set(), 0
    while offset < len(events):
        start = offset + _EVENT.size
        offset = start + _EVENT.unpack_from(events, offset)[3]
        names.add(os.fsdecode(events[start:offset].rstrip(b"\0")))
    return names
