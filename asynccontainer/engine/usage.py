"""What containers use: the isolators' statistics, added up over a container's attempts."""

import os
from contextlib import suppress
from typing import Any

import msgspec

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store import clock
from asynccontainer.runtime.exitfile import ExitRecord
from asynccontainer.status import Usage
from asynccontainer.tasks import log

_SUMS = ("cpu_seconds", "io_read", "io_written", "net_received", "net_sent", "gpu_seconds")
_NAMES = (*_SUMS, "memory", "memory_peak", "pids", "gpu_memory", "gpu_percent")


async def current(container: ManagedContainer) -> Usage:
    """What the container has used so far."""
    earlier = container.record.usage
    if not container.is_running:
        return earlier or Usage()
    return _add(earlier, await _ask(container) | _gpu_time(container, clock.now(container.record)))


async def totals(container: ManagedContainer, exit: ExitRecord | None, finished: float) -> Usage:
    """The totals with this attempt, whose processes have gone and which is not yet cleaned up."""
    reaped = exit.get("io", {}) if exit else {}
    values = reaped | await _ask(container) | {"memory": None, "pids": None}
    return _add(container.record.usage, values | _gpu_time(container, finished))


def _gpu_time(container: ManagedContainer, until: float) -> dict[str, float]:
    mark, usage_interval = container.record.mark, container.record.usage_interval
    if not mark or not usage_interval:
        return {}
    return {"gpu_seconds": round(usage_interval.gpus * max(until - mark.started, 0), 6)}


async def _ask(container: ManagedContainer) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, answer in (await container.backend.usage(container.workload)).items():
        try:
            plain = msgspec.json.decode(msgspec.json.encode(dict(answer)), type=dict[str, Any])
            known = {key: plain.pop(key) for key in _NAMES if key in plain}
            msgspec.convert(known, Usage)
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            log.warning("the %s isolator's usage gave no statistics: %s", name, error)
            continue
        values |= known
        if plain:
            values.setdefault("isolators", {})[name] = plain
    return values


def _add(earlier: Usage | None, values: dict[str, Any]) -> Usage:
    if earlier:
        for name in _SUMS:
            if (amount := getattr(earlier, name)) is not None:
                values[name] = amount + (values.get(name) or 0)
        if earlier.memory_peak is not None:
            values["memory_peak"] = max(earlier.memory_peak, values.get("memory_peak") or 0)
    return Usage(**values)


# How often a GPU container's supervisor touches its exit record, which costs no commit.
HEARTBEAT_SECONDS = 60


def last_alive(container: ManagedContainer, was_seen_alive: bool) -> float:
    """When an attempt that left no exit record last ran, which may be before a power cut."""
    now = clock.now(container.record)
    if was_seen_alive:
        return now
    moments = [container.record.mark.started if container.record.mark else 0]
    for path in (container.directory.exit, container.directory.log):
        with suppress(OSError):
            moments.append(os.stat(path).st_mtime)
    return min(max(moments), now)
