"""Whether another attempt follows one that has ended, by a restart policy or a preemption."""

import msgspec

from asynccontainer.engine.store import clock
from asynccontainer.engine.store.record import Outcome, Record
from asynccontainer.status import Reason

_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 60
# After an attempt that ran this long, the back-off starts afresh.
_STEADY_SECONDS = 10
# After these it queues anew: what it holds may be the cause, or is another's now.
_GIVES_BACK = (Reason.GPU_FAULT, Reason.LAUNCH_FAILED, Reason.PREEMPTED, Reason.STOPPED)
# An attempt that ends sooner is part of a crash loop. Loading a model alone can take minutes.
_CRASH_LOOP_SECONDS = 600


def is_possible(record: Record) -> bool:
    """Whether its restart policy could still add an attempt."""
    policy, _, most = record.spec.restart.partition(":")
    return (
        policy != "no" and not record.is_last_attempt and (not most or record.restarts < int(most))
    )


def conclude(record: Record, outcome: Outcome | None) -> None:
    """Make it the container's end, or plan the next attempt. One commit then holds the decision."""
    if outcome is None:
        return
    if record.is_restarting and not record.is_last_attempt:
        _begin_afresh(record, outcome)
        return
    if outcome.reason is Reason.PREEMPTED and record.is_last_attempt:
        outcome.reason, outcome.message = Reason.STOPPED, None
    if outcome.reason is Reason.PREEMPTED:
        assert record.mark
        record.preemptions += 1
        record.leaves_by = outcome.finished
        record.previous, record.previous_start, record.mark = outcome, record.mark.started, None
        outcome.message = describe(record)
        return
    record.leaves_by = None
    if not _follows(record, outcome):
        if record.previous and outcome.reason is Reason.STOPPED and not outcome.ran:
            outcome = msgspec.structs.replace(
                record.previous, reason=outcome.reason, finished=outcome.finished, message=None
            )
        record.outcome, record.restart_at = outcome, None
        return
    if record.mark and outcome.ran:
        record.previous_start = record.mark.started
        if outcome.finished - record.mark.started >= _STEADY_SECONDS:
            record.back_off = 0
    record.back_off = min(max(2 * record.back_off, _FIRST_SECONDS), _LONGEST_SECONDS)
    record.restart_at = outcome.finished + record.back_off
    record.previous, record.mark = outcome, None


def _begin_afresh(record: Record, outcome: Outcome) -> None:
    """Have the attempt that a `restart` asked for follow, at once and through the queue."""
    if record.mark and outcome.ran:
        record.previous_start = record.mark.started
    record.previous = msgspec.structs.replace(outcome, reason=Reason.STOPPED)
    record.restart_grace, record.back_off = None, 0
    record.mark = record.restart_at = record.leaves_by = None


def was_stopped(record: Record, outcome: Outcome) -> bool:
    """Whether a user's stop or signal, if there was one, is what brought this outcome about."""
    if outcome.reason is Reason.EXITED and outcome.exit_code == 0:
        return False
    if not (record.kill_signal and record.killed_at):
        return True
    is_prompt = outcome.finished <= record.killed_at + record.spec.stop_grace
    has_no_other_cause = outcome.reason in (Reason.EXITED, Reason.SIGNALED, Reason.STOPPED)
    return has_no_other_cause and (is_prompt or outcome.exit_code == 128 + record.kill_signal)


def keeps_reservation(record: Record) -> bool:
    """Whether the next attempt runs on what the last one held."""
    return record.previous is not None and record.previous.reason not in _GIVES_BACK


def is_crash_looping(record: Record) -> bool:
    """Whether its last attempt ended soon after it had started."""
    previous, started = record.previous, record.previous_start
    return not (previous and started) or previous.finished - started < _CRASH_LOOP_SECONDS


def seconds_left(record: Record) -> float:
    """The rest of the back-off. It is never more than the whole, whatever the clock does."""
    now = clock.now(record)
    return min(max((record.restart_at or 0) - now, 0), record.back_off)


def describe(record: Record) -> str | None:
    """What its status says of a preemption, or of a back-off."""
    if record.leaves_by:
        whom = record.preempted_for or "another request"
        if record.mark:
            return f"being preempted for {whom}"
        times = "" if record.preemptions == 1 else f" {record.preemptions} times, last"
        return f"preempted{times} for {whom}"
    previous = record.previous
    if previous is None or record.restart_at is None:
        return None
    cause = (previous.message or f"exit code {previous.exit_code}").splitlines()[0]
    return f"restarting after a pause of {record.back_off:g} s ({cause})"


def _follows(record: Record, outcome: Outcome) -> bool:
    if not is_possible(record) or outcome.reason in (Reason.STOPPED, Reason.CANCELLED, Reason.IDLE):
        return False
    if outcome.reason is Reason.LAUNCH_FAILED:
        # What never ran has a mistake in its spec. What did may only lack a mount after a reboot.
        return record.previous is not None
    succeeded = outcome.reason is Reason.EXITED and outcome.exit_code == 0
    return record.spec.restart == "always" or not succeeded
