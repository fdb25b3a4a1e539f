"""The exit record: how an attempt ended, left on disk by its supervisor.

The file is JSON padded with NULs. Its space is taken before the container starts, so that a
container which fills the disk cannot lose its own exit code.
"""

import json
import os
from typing import Literal, NotRequired, TypedDict

SIZE = 16384


class ExitRecord(TypedDict):
    """How an attempt ended."""

    # False if the engine went away before it said `start`: the command certainly never ran.
    released: bool
    # Why the command could not be started.
    failure: str | None
    exec_error: Literal["not_found", "not_executable"] | None
    code: int | None
    signal: int | None
    # Why the supervisor ended it, if it did.
    stop_reason: str | None
    finished: float
    log_size: int
    # The bytes that the log lacks, because the container had to end while they waited for room.
    lost_output: int
    snapshots: dict[str, str]
    # The bytes that init, and all that it waited for, read from and wrote to storage; and,
    # if the plan has a snapshot of its counters, those that its link carried.
    io: NotRequired[dict[str, int]]
    # With a `failure`: the system call's error, and whether the host is known to be at fault.
    errno: NotRequired[int | None]
    is_hosts: NotRequired[bool]
    # The supervisor sent SIGKILL, for a stop or at a client's request.
    was_sent_sigkill: NotRequired[bool]
    # The wall clock's reading at boot, as of `finished`. It changes when the clock is stepped.
    clock: NotRequired[float]


def reserve(file: int) -> None:
    """Take the record's space on the disk."""
    os.posix_fallocate(file, 0, SIZE)


def write(file: int, record: ExitRecord) -> None:
    """Write the record, without its snapshots if they do not fit."""
    text = json.dumps(record).encode()
    if len(text) > SIZE:
        text = json.dumps({**record, "snapshots": {}}).encode()
    os.pwrite(file, text.ljust(SIZE, b"\0"), 0)  # It may replace a longer one.


def decode(raw: bytes) -> object:
    """The JSON in the file, or None if nothing was written. ValueError if it is damaged."""
    text = raw.rstrip(b"\0")
    if not text and len(raw) == SIZE:
        return None
    return json.loads(text)
