"""The pool as callers see it: the isolator's report, with what the engine knows of containers."""

import math
from dataclasses import replace

from asynccontainer.engine.admission.queue import Queue
from asynccontainer.engine.hooks import Hooks
from asynccontainer.engine.job import Job
from asynccontainer.engine.reports.survey import resources
from asynccontainer.engine.roster import Roster, is_open_to
from asynccontainer.status import Gpu, Holder, State, Status, timestamp
from asynccontainer.userns.members import Member


async def report(hooks: Hooks, roster: Roster, member: Member | None) -> list[Gpu]:
    gpus: list[Gpu] = list((await resources(hooks))["gpus"])
    await hooks.survey("_detail", gpus)
    return [
        replace(gpu, holders=[_named(each, roster, member) for each in gpu.holders]) for gpu in gpus
    ]


def queue(roster: Roster, order: Queue, member: Member | None) -> list[Status]:
    """Those who wait in line and ask for GPUs, in the queue's order."""
    jobs = [
        job
        for job in roster.live.values()
        if job.state is State.QUEUED and not job.is_reserved and job.record.spec.resources.gpus
    ]
    # One with no ticket is about to take one, or to leave.
    jobs.sort(key=lambda job: order.policy.rank(job.ticket) if job.ticket else (math.inf,))
    return [job.status() if is_open_to(job, member) else _public(job) for job in jobs]


def _public(job: Job) -> Status:
    """All that another user sees of one that waits."""
    return Status(
        id=job.id,
        name="",
        state=job.state,
        message=job.ticket.line.message if job.must_wait and job.ticket else None,
        owner=job.record.owner,
        created=timestamp(job.record.created),
    )


def _named(holder: Holder, roster: Roster, member: Member | None) -> Holder:
    # Another user's lease may bear any id.
    if holder.owner or (job := roster.get(holder.id)) is None:
        return holder
    attempt = job.record.attempt
    since = timestamp(attempt.started) if attempt else None
    name = job.record.name if is_open_to(job, member) else None
    return replace(holder, name=name, owner=job.record.owner, since=since)
