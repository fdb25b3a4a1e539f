"""The subordinate ids that the host has given a user."""

import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Literal

# The lines of uid_map or gid_map: first id inside, first id outside, count.
Ranges = tuple[tuple[int, int, int], ...]

_LOOKUP_SECONDS = 10
# Linux takes 340 lines, within one page.
_MOST_RANGES = 100


def find_ranges(kind: Literal["uid", "gid"]) -> Ranges:
    return ranges_of(kind, os.geteuid(), os.geteuid() if kind == "uid" else os.getegid())


def ranges_of(kind: Literal["uid", "gid"], uid: int, own: int) -> Ranges:
    """The user's `own` id as 0, then the subordinate ones from 1 on."""
    ranges, inside = [(0, own, 1)], 1
    for first, count in _granted(kind, uid)[:_MOST_RANGES]:
        if count and all(first + count <= at or at + size <= first for _, at, size in ranges):
            ranges.append((inside, first, count))
            inside += count
    return tuple(ranges)


def _granted(kind: str, uid: int) -> list[tuple[int, int]]:
    names = [str(uid)]
    with suppress(KeyError):
        names.append(pwd.getpwuid(uid).pw_name)
    rows = [line.split(":") for line in _read(f"/etc/sub{kind}").splitlines()]
    rows = [row[1:] for row in rows if row[0] in names] or _ask_directory(kind, names[-1])
    numbers = [row for row in rows if len(row) == 2 and all(map(str.isdecimal, row))]
    return [(int(first), int(count)) for first, count in numbers]


def _ask_directory(kind: str, name: str) -> list[list[str]]:
    """On a cluster the ranges may come from a server, such as FreeIPA."""
    settings = _read("/etc/nsswitch.conf").splitlines()
    program = shutil.which("getsubids")
    if program and any(line.startswith("subid:") for line in settings):
        with suppress(OSError, subprocess.SubprocessError):
            command = [program, *["-g"] * (kind == "gid"), name]
            listed = subprocess.run(command, capture_output=True, timeout=_LOOKUP_SECONDS).stdout
            return [line.split()[-2:] for line in os.fsdecode(listed).splitlines()]
    return []


def _read(path: str) -> str:
    with suppress(OSError):
        return os.fsdecode(Path(path).read_bytes())
    return ""
