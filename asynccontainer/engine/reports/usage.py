"""What containers use: the isolators' statistics, added up over a container's tries."""

from typing import Any

import msgspec

from asynccontainer.engine.hooks import Hooks
from asynccontainer.engine.job import Job
from asynccontainer.engine.storage import clock
from asynccontainer.engine.tasks import log
from asynccontainer.runtime.exitfile import ExitRecord
from asynccontainer.status import State, Usage

_SUMS = ("cpu_seconds", "io_read", "io_written", "net_received", "net_sent", "gpu_seconds")
_NAMES = (*_SUMS, "memory", "memory_peak", "pids", "gpu_memory", "gpu_percent")


async def current(hooks: Hooks, job: Job) -> Usage:
    earlier = job.record.usage
    if job.state is not State.RUNNING:
        return earlier or Usage()
    return _add(earlier, await _ask(hooks, job) | _gpu_time(job, clock.now(job.record)))


async def totals(hooks: Hooks, job: Job, exit: ExitRecord | None, finished: float) -> Usage:
    """After a try's processes have gone, and before its clean-up."""
    reaped = exit.get("io", {}) if exit else {}
    values = reaped | await _ask(hooks, job) | {"memory": None, "pids": None}
    return _add(job.record.usage, values | _gpu_time(job, finished))


def _gpu_time(job: Job, until: float) -> dict[str, float]:
    attempt, tenancy = job.record.attempt, job.record.tenancy
    if not attempt or not tenancy:
        return {}
    return {"gpu_seconds": round(tenancy.gpus * max(until - attempt.started, 0), 6)}


async def _ask(hooks: Hooks, job: Job) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, answer in (await hooks.survey("usage", job.workload)).items():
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
