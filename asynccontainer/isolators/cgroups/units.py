"""Where systemd has put this process, and what a move to a scope of our own would leave behind."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from asynccontainer.linux import cgroups
from asynccontainer.linux.cgroups import Hierarchy

# How each file starts while it limits nothing.
_UNLIMITED = {
    "cpu.cfs_quota_us": "-1",
    "cpu.max": "max",
    "memory.high": "max",
    "memory.limit_in_bytes": "92233720368547",
    "memory.max": "max",
    "memory.swap.max": "max",
}
_EMPTY_IF_UNLIMITED = ("cpuset.cpus", "cpuset.mems", "io.max")


class UnitPlacement(NamedTuple):
    """The systemd unit that holds this process, and where our scope would go."""

    unit: str
    # The user manager's unit, if `unit` is one of that manager's.
    manager: str | None
    # Where the scope goes; None leaves that to the manager.
    slice: str | None
    # The cgroups that hold this process and would not hold the scope, in every hierarchy.
    left: Sequence[str]


def find_placement(hierarchies: Sequence[Hierarchy], uid: int) -> UnitPlacement | None:
    """This process's unit, or None if systemd alone has not chosen its cgroups."""
    if any(each.own is None for each in hierarchies):
        return None
    paths = {each: (each.own or "").removeprefix(each.top).split("/")[1:] for each in hierarchies}
    # On v1, systemd stops short of the unit in a hierarchy where that needs no cgroup.
    path = max(paths.values(), key=len, default=[])
    if any(each != path[: len(each)] for each in paths.values()):
        return None
    kept = slices = _slices(path)
    manager, rest = None, path[len(slices) :]
    if len(rest) > 1 and rest[0].startswith("user@"):
        manager = rest[0]
        rest = rest[1 + len(_slices(rest[1:])) :]
    if len(rest) != 1 or not rest[0].endswith((".service", ".scope")):
        return None
    if uid == 0:
        target: str | None = slices[-1] if slices else "-.slice"
    elif manager == f"user@{uid}.service":
        kept, target = path[:-1], (path[-2] if path[-2] != manager else "-.slice")
    else:
        home = ["user.slice", f"user-{uid}.slice"]
        kept, target = list(takewhile(home.__contains__, slices)), None
    left = [
        "/".join([hierarchy.top, *parts[: depth + 1]])
        for hierarchy, parts in paths.items()
        for depth in range(len(kept), len(parts))
    ]
    # systemd puts an underscore before a name that could be a control file's.
    return UnitPlacement(
        rest[0].removeprefix("_"), manager, target and target.removeprefix("_"), left
    )


def _slices(path: list[str]) -> list[str]:
    return list(takewhile(lambda name: name.endswith(".slice"), path))


def first_limit(directories: Sequence[str]) -> str | None:
    """The path of a control file that limits one of these cgroups."""
    for directory in directories:
        for name in sorted({*_UNLIMITED, *_EMPTY_IF_UNLIMITED}.intersection(os.listdir(directory))):
            with suppress(FileNotFoundError):
                value = cgroups.read(directory, name).strip()
                if value and not (name in _UNLIMITED and value.startswith(_UNLIMITED[name])):
                    return f"{directory}/{name}"
    return None
