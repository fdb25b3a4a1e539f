"""The pool as callers see it: the isolator's report, with what the engine knows of containers."""

import math
from dataclasses import replace

from asynccontainer.auth.principal import Member
from asynccontainer.engine.admission import Queue
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.index import ContainerIndex, is_open_to
from asynccontainer.engine.survey import resources
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.status import Gpu, Holder, State, Status, timestamp


async def report(hooks: HookRunner, index: ContainerIndex, member: Member | None) -> list[Gpu]:
    gpus: list[Gpu] = list((await resources(hooks))["gpus"])
    await hooks.survey("_detail", gpus)
    return [
        replace(gpu, holders=[_named(each, index, member) for each in gpu.holders]) for gpu in gpus
    ]


def queue(index: ContainerIndex, order: Queue, member: Member | None) -> list[Status]:
    """Those who wait in line and ask for GPUs, in the queue's order."""
    containers = [
        container
        for container in index.live.values()
        if container.state is State.QUEUED
        and not container.is_reserved
        and container.record.spec.resources.gpus
    ]
    # One with no ticket is about to take one, or to leave.
    containers.sort(
        key=lambda container: (
            order.policy.rank(container.ticket) if container.ticket else (math.inf,)
        )
    )
    return [
        container.status() if is_open_to(container, member) else _public(container)
        for container in containers
    ]


def _public(container: ManagedContainer) -> Status:
    """All that another user sees of one that waits."""
    return Status(
        id=container.id,
        name="",
        state=container.state,
        message=container.ticket.line.message if container.must_wait and container.ticket else None,
        owner=container.record.owner,
        created=timestamp(container.record.created),
    )


def _named(holder: Holder, index: ContainerIndex, member: Member | None) -> Holder:
    # Another user's lease may bear any id.
    if holder.owner or (container := index.get(holder.id)) is None:
        return holder
    mark = container.record.mark
    since = timestamp(mark.started) if mark else None
    name = container.record.name if is_open_to(container, member) else None
    return replace(holder, name=name, owner=container.record.owner, since=since)
