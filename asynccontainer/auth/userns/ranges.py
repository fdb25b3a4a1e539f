"""The subordinate ids that the host has given a user."""

import os
import pwd
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

# The lines of uid_map or gid_map: first id inside, first id outside, count.
Ranges = tuple[tuple[int, int, int], ...]

# A line of /etc/subuid or /etc/subgid: owner, first id, count.
_Grant = tuple[str, int, int]

SUBORDINATE_UIDS = "/etc/subuid"
_LOOKUP_SECONDS = 10
# Linux takes 340 lines, within one page.
_MOST_RANGES = 100


def id_maps(uid: int, gid: int) -> tuple[Ranges, Ranges]:
    """A user's uid and gid maps. Subordinate ids are of use only if it has both kinds."""
    uids, gids = _ranges_of("uid", uid, uid), _ranges_of("gid", uid, gid)
    return (uids, gids) if len(uids) > 1 and len(gids) > 1 else (uids[:1], gids[:1])


def _ranges_of(kind: Literal["uid", "gid"], uid: int, own: int) -> Ranges:
    """A user's id map: the `own` id as 0, then the subordinate ones from 1 on."""
    ranges, inside = [(0, own, 1)], 1
    for first, count in _granted(kind, uid)[:_MOST_RANGES]:
        if count and all(first + count <= at or at + size <= first for _, at, size in ranges):
            ranges.append((inside, first, count))
            inside += count
    return tuple(ranges)


def is_subordinate(uid: int) -> bool:
    """Whether /etc/subuid grants that id to anybody. Raises OSError if the file is unreadable."""
    return any(first <= uid < first + count for _, first, count in _grants(SUBORDINATE_UIDS))


def _granted(kind: str, uid: int) -> list[tuple[int, int]]:
    names = [str(uid)]
    with suppress(KeyError):
        names.append(pwd.getpwuid(uid).pw_name)
    own = []
    with suppress(OSError):
        own = [grant for grant in _grants(f"/etc/sub{kind}") if grant[0] in names]
    return [(first, count) for _, first, count in own or _ask_directory(kind, names[-1])]


def _grants(path: str) -> list[_Grant]:
    try:
        found = os.stat(path)
        return _read_grants(path, (found.st_ino, found.st_ctime_ns, found.st_size))
    except FileNotFoundError:
        return []


@lru_cache(maxsize=2)
def _read_grants(path: str, _version: object) -> list[_Grant]:
    """The shared agent asks at every connection, so each version of a file is parsed once."""
    lines = os.fsdecode(Path(path).read_bytes()).splitlines()
    return _parse(line.strip().split(":") for line in lines if not line.startswith("#"))


def _parse(rows: Iterable[list[str]]) -> list[_Grant]:
    valid = (row for row in rows if len(row) == 3 and all(map(str.isdecimal, row[1:])))
    return [(owner, int(first), int(count)) for owner, first, count in valid]


def _ask_directory(kind: str, name: str) -> list[_Grant]:
    """On a cluster the ranges may come from a directory server, such as FreeIPA."""
    with suppress(OSError, subprocess.SubprocessError):
        services = Path("/etc/nsswitch.conf").read_bytes().splitlines()
        program = shutil.which("getsubids")
        if program and any(line.startswith(b"subid:") for line in services):
            command = [program, *["-g"] * (kind == "gid"), name]
            listed = subprocess.run(command, capture_output=True, timeout=_LOOKUP_SECONDS).stdout
            return _parse([name, *line.split()[-2:]] for line in os.fsdecode(listed).splitlines())
    return []
