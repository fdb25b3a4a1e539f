"""Exit codes."""

from typing import Any

FAILED = 1
BAD_USAGE = 2
TIMED_OUT = 124
# Our own failure, in a command whose other codes are the container's.
NOT_RUN = 125
INTERRUPTED = 130
PIPE_CLOSED = 141

_BY_EXEC_ERROR = {"not_executable": 126, "not_found": 127}
_BY_REASON = {
    "launch_failed": NOT_RUN,
    "lost": NOT_RUN,
    "cancelled": NOT_RUN,
    "timeout": TIMED_OUT,
    "idle": TIMED_OUT,
    "oom": 137,
}


def of_container(status: dict[str, Any], unknown: int = NOT_RUN) -> int:
    """The code that stands for a terminated container."""
    if status["exec_error"] in _BY_EXEC_ERROR:
        return _BY_EXEC_ERROR[status["exec_error"]]
    code: int | None = _BY_REASON.get(status["reason"], status["exit_code"])
    return unknown if code is None else code


def of_first_failure(statuses: list[dict[str, Any]], unknown: int = NOT_RUN) -> int:
    """The code of the first of these terminated containers that failed, or 0."""
    return next(filter(None, (of_container(status, unknown) for status in statuses)), 0)
