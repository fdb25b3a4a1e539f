"""Reading a plan from its file, where the engine has marshalled its dataclasses as dicts.

The runtime uses plain namespaces with the same fields. Loading `dataclasses` into the launcher
would slow its start, and add to the memory of every container.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar, cast

from asynccontainer.runtime.protocol import read_marshalled

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

T = TypeVar("T")


def read_plan(file: int, sources: Mapping[str, int] = {}) -> LaunchPlan:
    """The plan in a file. `sources` has the descriptors of mounts, by the engine's names."""
    plan = SimpleNamespace(**read_marshalled(file))
    for name in ("mounts", "nodes", "files"):
        setattr(plan, name, [SimpleNamespace(**fields) for fields in getattr(plan, name)])
    for mount in plan.mounts:
        if isinstance(mount.source, int):
            mount.source = sources.get(f"mount {mount.source}")
    plan.id_map = plan.id_map and SimpleNamespace(**plan.id_map)
    return cast("LaunchPlan", plan)


def replace(part: T, **changes: object) -> T:
    """A copy of a plan, or of one of its parts, with some fields changed."""
    return cast("T", SimpleNamespace(**vars(part) | changes))
