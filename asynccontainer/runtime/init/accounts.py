"""Finding a user in the container's own passwd and group files, without NSS."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from asynccontainer.linux.paths import read_in_root
from asynccontainer.runtime.steps import Failure

_MAX_FILE = 4 << 20


class ContainerUser(NamedTuple):
    """The ids and home directory that a command runs with."""

    uid: int
    gid: int
    groups: list[int]
    home: str
    # Those of `groups` that the spec asks for.
    added_groups: tuple[int, ...] = ()


def find_account(root: int, user: str | None, added_groups: Iterable[str] = ()) -> ContainerUser:
    """Look up `name`, `uid`, `name:group` or `uid:gid`. As in Docker, numbers need no entry."""
    user_part, _, group_part = (user or "").partition(":")
    user_part = user_part or "0"
    users = [row for row in _rows(root, "/etc/passwd", 6) if _is_id(row[3])]
    groups = _rows(root, "/etc/group", 4)

    if entry := _find(users, user_part, "user", "/etc/passwd"):
        name, uid, gid, home = entry[0], int(entry[2]), int(entry[3]), entry[5] or "/"
    else:
        name, uid, gid = None, int(user_part), 0
        home = "/" if uid else "/root"

    added = tuple(_group_id(groups, each) for each in added_groups)
    if group_part:
        gid, listed = _group_id(groups, group_part), []
    else:
        listed = [int(row[2]) for row in groups if name in row[3].split(",")]
    return ContainerUser(uid, gid, sorted({gid, *listed, *added}), home, added)


def _group_id(rows: list[list[str]], group: str) -> int:
    entry = _find(rows, group, "group", "/etc/group")
    return int(entry[2] if entry else group)


def _is_id(text: str) -> bool:
    # The id 2**32 - 1 would mean "leave it unchanged", which is root.
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32 - 1


def _rows(root: int, path: str, width: int) -> list[list[str]]:
    lines = os.fsdecode(read_in_root(root, path, _MAX_FILE)).replace("\0", "").split("\n")
    rows = [line.strip().split(":") for line in lines]
    return [row for row in rows if len(row) >= width and row[0] and _is_id(row[2])]


def _find(rows: list[list[str]], wanted: str, kind: str, path: str) -> list[str] | None:
    # A number is never looked up as a name: an image could name its root "1000".
    if _is_id(wanted):
        return next((row for row in rows if int(row[2]) == int(wanted)), None)
    for row in rows:
        if row[0] == wanted:
            return row
    raise Failure(
        f"the container's {path} has no {kind} {wanted!r}\nGive a name from it, or an id."
    )
