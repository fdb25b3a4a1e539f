"""What the ledger must know of a container: how much GPU it has, and when it was last alive."""

import os
from contextlib import suppress

from asynccontainer.engine.job import Job
from asynccontainer.engine.storage import clock

# How often a GPU container's supervisor touches its exit record, which costs no commit.
HEARTBEAT_SECONDS = 60


def weight(job: Job) -> float:
    """In whole GPUs."""
    if (request := job.record.spec.resources.gpus) is None:
        return 0
    state = job.workload._states.get("gpu/nvidia", {})
    return float(state.get("size", len(job.workload.gpus)) * request.fraction)


def last_alive(job: Job, was_seen_alive: bool) -> float:
    """For one that left no exit record. A power cut may lie long before this engine's start."""
    now = clock.now(job.record)
    if was_seen_alive:
        return now
    moments = [job.record.attempt.started if job.record.attempt else 0]
    for path in (job.folder.exit, job.folder.log):
        with suppress(OSError):
            moments.append(os.stat(path).st_mtime)
    return min(max(moments), now)
