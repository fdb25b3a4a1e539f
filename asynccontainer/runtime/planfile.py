"""Reading the file of a plan. The engine marshals dataclasses as dicts, with our interpreter.

The file starts with the few fields that a supervisor needs, which is all that it reads until an
exec: every page that it touches is memory that each container costs.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

SUPERVISOR_FIELDS = (
    *("namespaces", "cgroup_v2", "id_map", "stand_in", "terminal", "has_input"),
    *("snapshots", "stop_signal", "stop_grace"),
)


def read_supervisor_fields(file: int, size: int) -> LaunchPlan:
    """It has only the fields of `SUPERVISOR_FIELDS`."""
    return _plan(os.pread(file, size, 0))


def read_plan(file: int, start: int, sources: Mapping[str, int] = {}) -> LaunchPlan:
    """`sources` has the descriptors of mounts, under the names that the engine gave them."""
    plan = _plan(os.pread(file, os.fstat(file).st_size, start))
    for name in ("mounts", "nodes", "files"):
        setattr(plan, name, [SimpleNamespace(**fields) for fields in getattr(plan, name)])
    for mount in plan.mounts:
        if isinstance(mount.source, int):
            vars(mount)["source"] = sources.get(f"mount {mount.source}")
    return plan


def _plan(encoded: bytes) -> LaunchPlan:
    plan = SimpleNamespace(**marshal.loads(encoded))
    plan.id_map = plan.id_map and SimpleNamespace(**plan.id_map)
    return cast("LaunchPlan", plan)
