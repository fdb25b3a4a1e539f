"""The files that a caller names, reached with its rights and then used by descriptor."""

import os
import stat
from collections.abc import Callable
from typing import IO

from asynccontainer.auth.principal import Member, start_as
from asynccontainer.errors import Error, error_for
from asynccontainer.images.sources.model import T, Unavailable
from asynccontainer.linux.paths import open_plainly
from asynccontainer.spec.problems import show


def look_as(member: Member | None, work: Callable[[], T]) -> T:
    return start_as(member, work).result() if member else work()


def unreadable(error: OSError, text: str) -> Error:
    """The error for a caller's file. A missing one may lie on a file system that is not mounted."""
    return Unavailable(text) if isinstance(error, FileNotFoundError) else error_for(error, text)


def _open(path: str, flags: int, member: Member | None) -> int:
    if member:
        return start_as(member, lambda: open_plainly(path, flags)).result()
    return os.open(path, flags)


def status_of(path: str, member: Member | None) -> os.stat_result:
    file = _open(path, os.O_PATH, member)
    try:
        return os.fstat(file)
    finally:
        os.close(file)


def is_file(path: str, member: Member | None) -> bool:
    try:
        return stat.S_ISREG(status_of(path, member).st_mode)
    except (OSError, ValueError):
        return False


def open_regular(path: str, member: Member | None) -> IO[bytes]:
    # Opening a FIFO would block, and opening a device may act on it.
    if stat.S_ISREG(status_of(path, member).st_mode):
        file = _open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, member)
        if stat.S_ISREG(os.fstat(file).st_mode):
            return open(file, "rb")
        os.close(file)
    raise Error(f"{show(path)} is not a regular file")
