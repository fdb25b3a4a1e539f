"""The files that a caller names, reached with its rights and then used by descriptor."""

import os
import stat
from collections.abc import Callable
from typing import IO

from asynccontainer.auth.principal import Member, Principal, start_as
from asynccontainer.errors import Error, error_for
from asynccontainer.images.sources.model import T, Unavailable
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_plainly
from asynccontainer.spec.problems import show


def look_as(principal: Principal, work: Callable[[], T]) -> T:
    """Run `work` with the principal's rights to files, and wait for it."""
    return start_as(principal, work).result() if isinstance(principal, Member) else work()


def unreadable(error: OSError, text: str) -> Error:
    """The error for a caller's file. A missing one may lie on a file system that is not mounted."""
    return Unavailable(text) if isinstance(error, FileNotFoundError) else error_for(error, text)


def _open(path: str, flags: int, principal: Principal) -> int:
    if isinstance(principal, Member):
        return start_as(principal, lambda: open_plainly(path, flags)).result()
    return os.open(path, flags)


def status_of(path: str, principal: Principal) -> os.stat_result:
    """A file's `stat`, as the principal sees it."""
    with held(_open(path, os.O_PATH, principal)) as file:
        return os.fstat(file)


def is_file(path: str, principal: Principal) -> bool:
    """Whether the principal sees a regular file there."""
    try:
        return stat.S_ISREG(status_of(path, principal).st_mode)
    except (OSError, ValueError):
        return False


def open_regular(path: str, principal: Principal) -> IO[bytes]:
    """Open a regular file for reading, with the principal's rights."""
    # Opening a FIFO would block, and opening a device may act on it.
    if stat.S_ISREG(status_of(path, principal).st_mode):
        file = _open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, principal)
        if stat.S_ISREG(os.fstat(file).st_mode):
            return open(file, "rb")
        os.close(file)
    raise Error(f"{show(path)} is not a regular file")
