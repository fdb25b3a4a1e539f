"""The ids of this process's user namespace, and changing the credentials of one thread.

The C library's calls would change those of every thread.
"""

import errno
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from asynccontainer.linux.capabilities import held_capabilities, mask_of, set_capabilities
from asynccontainer.linux.libc import syscall

_ONLY_ASK = 0xFFFFFFFF
_JOIN_SESSION_KEYRING = 1


def see_files_as(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Open files as that user from now on, in this thread.

    The real user id stays, so that user gains no right to signal or trace us.
    """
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
    """Leave the session keyring, since whoever inherits it may use its keys under any id."""
    try:
        syscall("keyctl", _JOIN_SESSION_KEYRING, None)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # Then nobody here can use keys.
            raise


_ALL = range(0xFFFFFFFF)


class Ids(NamedTuple):
    """The user and group ids that exist in a user namespace."""

    uids: tuple[range, ...]
    gids: tuple[range, ...]

    @property
    def are_the_hosts(self) -> bool:
        """Whether this is the initial user namespace, which has every id."""
        return self.uids == (_ALL,)

    def has_user(self, uid: int) -> bool:
        """Whether that user id exists."""
        return any(uid in each for each in self.uids)

    def has_group(self, gid: int) -> bool:
        """Whether that group id exists."""
        return any(gid in each for each in self.gids)


_known: list[Ids] = []


def own_ids() -> Ids:
    """The ids of our user namespace, as of the first call or of the last `note_entered`."""
    if not _known:
        note_entered(_read("uid_map"), _read("gid_map"))
    return _known[0]


def note_entered(uids: Iterable[Sequence[int]], gids: Iterable[Sequence[int]]) -> None:
    """Record that this process has entered a user namespace with these maps."""
    _known[:] = [Ids(_inside(uids), _inside(gids))]


def host_uid() -> int:
    """Our user, as the namespace above knows it."""
    uid = os.getuid()
    rows = _read("uid_map")
    return next((at + uid - first for first, at, count in rows if 0 <= uid - first < count), uid)


def _read(name: str) -> list[list[int]]:
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return [list(map(int, line.split())) for line in file]
    except FileNotFoundError:  # A kernel without user namespaces.
        return [[0, 0, len(_ALL)]]


def _inside(rows: Iterable[Sequence[int]]) -> tuple[range, ...]:
    return tuple(range(first, first + count) for first, _, count in rows)
