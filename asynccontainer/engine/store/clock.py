"""Keeping durations true when the wall clock is stepped.

A record's times are Unix times, all as of one setting of the clock. When the clock is stepped they
are shifted with it, so that their differences stay what they were.
"""

import time

from asynccontainer.engine.store.record import Clock, Record
from asynccontainer.linux.process import boot_id
from asynccontainer.runtime.exitfile import ExitRecord

# A smaller change is the delay between reading the two clocks.
_LEAST_STEP_SECONDS = 1


def now(record: Record) -> float:
    """The Unix time, once the record has been brought up to the clock's present setting."""
    moment = time.time()
    present = Clock(boot_id(), moment - time.clock_gettime(time.CLOCK_BOOTTIME))
    known = record.clock
    if known is None or known.boot != present.boot:
        record.clock = present
    elif abs(step := present.at_boot - known.at_boot) >= _LEAST_STEP_SECONDS:
        record.clock = present
        _shift(record, step)
    return moment


def finished(record: Record, exit: ExitRecord) -> float:
    """When the record's attempt ended, by the clock as it is set now."""
    now(record)
    mark, clock = record.mark, record.clock
    if mark is None or clock is None or mark.supervisor.boot != clock.boot:
        return exit["finished"]
    step = clock.at_boot - exit.get("clock", clock.at_boot)
    return exit["finished"] + (step if abs(step) >= _LEAST_STEP_SECONDS else 0)


def _shift(record: Record, step: float) -> None:
    places = (
        (record, ("created", "waiting_since", "previous_start", "restart_at")),
        (record, ("requeued_at", "leaves_by", "killed_at")),
        (record.mark, ("started",)),
        (record.usage_interval, ("since",)),
        (record.previous, ("finished",)),
        (record.outcome, ("finished",)),
    )
    for holder, names in places:
        for name in names:
            if (moment := getattr(holder, name, None)) is not None:
                setattr(holder, name, moment + step)
