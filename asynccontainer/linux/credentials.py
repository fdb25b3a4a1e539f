"""Changing the rights of one thread. The C library's calls would change every thread's."""

import errno
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from asynccontainer.linux.capabilities import held_capabilities, mask_of, set_capabilities
from asynccontainer.linux.libc import syscall

_ONLY_ASK = 0xFFFFFFFF
_JOIN_SESSION_KEYRING = 1


def see_files_as(uid: int, gid: int, groups: Sequence[int]) -> None:
    """For good. Its real user stays, so that user gains no right to signal or trace us."""
    syscall("setgroups", len(groups), struct.pack(f"{len(groups)}I", *groups))
    _set_file_ids(uid, gid)
    set_capabilities(0)


@contextmanager
def allocating_as(uid: int, gid: int) -> Iterator[None]:
    """In the block, root keeps its rights to files, but cannot use the space reserved for root."""
    held = held_capabilities()
    _set_file_ids(uid, gid)
    try:
        set_capabilities(held, dormant=mask_of(["SYS_RESOURCE"]))
        yield
    finally:
        _set_file_ids(0, 0)
        set_capabilities(held)


def _set_file_ids(uid: int, gid: int) -> None:
    for call, id in (("setfsgid", gid), ("setfsuid", uid)):
        syscall(call, id)
        if syscall(call, _ONLY_ASK) != id:  # These two report no failure.
            raise OSError(errno.EPERM, f"{call}: cannot take the id {id}")


def leave_keys() -> None:
    """Whoever inherits a session keyring may use its keys, under any id."""
    try:
        syscall("keyctl", _JOIN_SESSION_KEYRING, None)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # Then nobody here can use keys.
            raise
