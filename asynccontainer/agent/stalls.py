"""Saying what a client waits for, when its agent is silent."""

from __future__ import annotations

CHECK_SECONDS = 1
# An agent that is seen to run may only be busy, and gets longer.
_UNSEEN_SECONDS, _BUSY_SECONDS = 1.5, 15


def describe(path: str, pid: int, unanswered: float) -> str | None:
    """Why the agent is silent, if that is worth a line.

    `pid` is 0 if it is unknown. `unanswered` is the seconds that a request has gone unaccepted.
    """
    state = _process_state(pid)
    if state in (b"T", b"t"):
        return (
            f"waiting for the agent (pid {pid}), which is stopped by a signal or a debugger; "
            f"`kill -CONT {pid}` resumes it"
        )
    if unanswered >= (_BUSY_SECONDS if state else _UNSEEN_SECONDS):
        return f"waiting for the agent at {path}, which has not answered yet"
    return None


def _process_state(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1]
    except OSError:
        return None
