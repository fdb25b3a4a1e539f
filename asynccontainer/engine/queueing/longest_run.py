"""The quota `longest_run`. All attempts of a container share it, so a restart gains no time."""

import math

from asynccontainer.auth.principal import Member
from asynccontainer.engine.store import clock
from asynccontainer.engine.store.record import Outcome, Record
from asynccontainer.errors import Error
from asynccontainer.isolators import Verdict
from asynccontainer.status import Reason

# Well past the grace that a supervisor gives at a timeout.
_OVERDUE_SECONDS = 30


def begin_attempt(record: Record, quota: float | None) -> float | None:
    """Put the attempt under the quota, and give the timeout for its supervisor."""
    record.longest_run = quota
    left = _left(record)
    if left is not None and left <= 0:
        record.is_last_attempt = True
        raise Error(_used_up(record))
    return attempt_timeout(record)


def attempt_timeout(record: Record) -> float | None:
    """The seconds from its start after which the supervisor ends the present attempt."""
    return _left(record) if _binds(record) else record.spec.timeout


def time_limit(record: Record, quota: float | None, timeout: float | None) -> float | None:
    """The seconds after which its present or next attempt is told to end."""
    most = record.longest_run if record.mark else quota
    left = None if most is None else max(most - record.time_used, 0)
    return min((each for each in (left, timeout) if each is not None), default=None)


def until_overdue(record: Record) -> float:
    """The seconds until the engine ends the attempt, since a member can hold up a supervisor."""
    assert record.mark
    limits, spec = [math.inf], record.spec
    if (left := _left(record)) is not None:
        limits.append(left + _OVERDUE_SECONDS)
    if spec.timeout and isinstance(record.principal, Member):  # A reservation may count on it.
        limits.append(spec.timeout + spec.stop_grace + _OVERDUE_SECONDS)
    now = clock.now(record)
    return record.mark.started + min(limits) - now


def give_up(record: Record) -> Verdict:
    """The verdict on an attempt that its supervisor has failed to end in time."""
    if not _binds(record):
        return Verdict(reason=Reason.TIMEOUT, message="")
    record.is_last_attempt = True
    return Verdict(reason=Reason.TIMEOUT, message=_used_up(record))


def end_attempt(record: Record, outcome: Outcome) -> None:
    """Count the attempt's time, and rule out another if none is left."""
    if not (isinstance(record.principal, Member) and record.mark and outcome.ran):
        return
    was_cut = outcome.reason is Reason.TIMEOUT and _binds(record)
    # The pause before it counts too, since a container keeps its GPUs meanwhile.
    record.time_used += record.back_off + max(outcome.finished - record.mark.started, 0)
    left = _left(record)
    if was_cut or (left is not None and left <= 0 and outcome.reason is not Reason.PREEMPTED):
        record.is_last_attempt = True
    if was_cut:
        others = (outcome.message or "").split("; ")
        kept = [text for text in others if text and not text.startswith("it ran past its timeout")]
        outcome.message = "; ".join([_used_up(record), *kept])


def _left(record: Record) -> float | None:
    return None if record.longest_run is None else record.longest_run - record.time_used


def _binds(record: Record) -> bool:
    left, timeout = _left(record), record.spec.timeout
    return left is not None and (timeout is None or left < timeout)


def _used_up(record: Record) -> str:
    return f"it used up {record.owner}'s quota (longest_run = {record.longest_run:g} s)"
