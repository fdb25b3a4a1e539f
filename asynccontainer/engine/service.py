"""What one user can ask of an engine. Whose containers it may touch is decided here alone."""

import re
import signal as signals
import socket
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from asynccontainer.auth import permissions
from asynccontainer.auth.principal import ROOT, Member, Principal, name_of
from asynccontainer.engine import restarts, usage
from asynccontainer.engine.container import STOPPED, ManagedContainer
from asynccontainer.engine.engine import Engine
from asynccontainer.engine.exec import open_exec, open_input
from asynccontainer.engine.index import not_found
from asynccontainer.engine.logs import Reader, read_log
from asynccontainer.engine.provisioning import describe
from asynccontainer.engine.store import clock
from asynccontainer.engine.store.record import Record
from asynccontainer.engine.store.store import StoreError
from asynccontainer.engine.survey import resources
from asynccontainer.engine.transitions import Phase
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.images.store import read_reference
from asynccontainer.isolators import Isolator
from asynccontainer.linux.process import Identity, identify
from asynccontainer.protocol.methods import Lifetime
from asynccontainer.spec import Spec
from asynccontainer.spec.execs import ExecRequest
from asynccontainer.status import (
    Event,
    Gpu,
    GpuTime,
    Holder,
    Image,
    LayerProgress,
    LogChunk,
    Pruned,
    State,
    Status,
    Usage,
    timestamp,
)
from asynccontainer.tasks import wait_for_all

_ID = re.compile(r"[0-9a-f]{12}")
_ENDING_SIGNALS = (signals.SIGKILL, signals.SIGTERM, signals.SIGINT, signals.SIGQUIT)


class LocalService:
    """An engine's `Service` for one principal. That protocol describes each method."""

    def __init__(self, engine: Engine, principal: Principal) -> None:
        self.engine = engine
        self._principal = principal

    async def submit(
        self,
        spec: Spec,
        *,
        id: str,
        lifetime: Lifetime = "kept",
        caller: int | None = None,
        environment: Mapping[str, str] = {},
        attached: bool = False,
        window: tuple[int, int] | None = None,
    ) -> Status:
        engine, principal = self.engine, self._principal
        engine.index.check_id(id, principal)
        container = engine.index.get(id)
        if container is None:
            if not _ID.fullmatch(id):
                raise Error(f"a container's id is 12 hexadecimal digits, not {id[:80]!r}")
            engine.check_open()
            record = Record(
                id=id,
                sequence=engine.next_sequence(),
                name=engine.index.name_for(spec, id, principal),
                spec=spec,
                owner=name_of(principal),
                member=principal if isinstance(principal, Member) else None,
                created=time.time(),
                lifetime=lifetime,
                caller=None if lifetime == "kept" else _identify_caller(caller),
            )
            clock.now(record)
            container = engine.submit(record)
            container.window = window
            if attached:
                container.backpressure.expect(caller)
        container.offer(environment)
        await container.until(lambda: container.phase is not Phase.SUBMITTED)
        if container.refusal:
            raise container.refusal
        return container.status()

    async def launched(self, ref: str) -> Status:
        container = await self._find(ref)
        await container.until(
            lambda: (
                container.phase is Phase.RUNNING
                or container.has_ended
                or container.will_wait
                or container.record.previous
            )
        )
        return container.status()

    async def status(self, ref: str) -> Status:
        return (await self._find(ref)).status()

    async def changes(self, ref: str) -> AsyncGenerator[Status, None]:
        container = await self._find(ref)
        told = None
        while True:
            status = container.status()
            if status == told:
                await container.next_change()
                continue
            yield (told := status)
            if status.state is State.TERMINATED:
                return

    async def wait(self, ref: str) -> Status:
        return await _final_status(await self._find(ref))

    def logs(
        self,
        ref: str,
        *,
        offset: int = 0,
        follow: bool = False,
        tail: int | None = None,
        hold: bool = False,
        since: float | None = None,
    ) -> AsyncGenerator[LogChunk, None]:
        return read_log(partial(self._find, ref), offset, follow, tail, hold, since)

    async def reader(self, ref: str, pid: int, offset: int) -> Reader:
        """A hold on the container's log for a client's process, which the agent moves along."""
        return Reader(await self._find(ref), pid, offset)

    async def exec(self, ref: str, request: ExecRequest) -> socket.socket:
        permissions.check_exec(self._principal, request)
        return await open_exec(await self._find(ref), request)

    async def input(self, ref: str, once: bool = False) -> socket.socket:
        container = await self._find(ref)
        channel = await open_input(container, once)
        if once and restarts.is_possible(container.record):
            try:
                with suppress(StoreError):  # The store tries again.
                    await container.save()
            except BaseException:
                channel.close()
                raise
        return channel

    async def stop(self, ref: str, grace: float | None = None) -> Status:
        container = await self._find(ref)
        container.end(STOPPED, container.record.spec.stop_grace if grace is None else grace)
        return await _final_status(container)

    async def cancel(self, refs: list[str]) -> list[str]:
        self.engine.check_open()
        found = {}
        for ref in refs:
            with suppress(NotFoundError):
                container = self.engine.index.find(ref, self._principal)
                is_waiting = not container.record.outcome and not container.has_process
                if container.is_accepted and is_waiting:
                    found[ref] = container
        # Nothing is awaited until all have their verdict, so none can take another's place.
        for container in found.values():
            container.end(STOPPED)
        for container in found.values():
            await _final_status(container)
        return list(found)

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        container = await self._find(ref)
        name, supervisor = container.record.name, container.supervisor
        if not 0 < signal < signals.NSIG:
            raise Error(f"{signal} is not the number of a signal")
        if container.record.outcome:
            raise Error(f"{name} has already ended")
        if supervisor and container.has_process:
            if forwarded and signal in _ENDING_SIGNALS:
                container.forbid_restart()
            # A terminal sends its keys' signals to the whole process group, as `sh -c` expects.
            to_group = forwarded and signal in (signals.SIGINT, signals.SIGQUIT)
            supervisor.send_signal(signal, to_group=to_group)
        elif signal in _ENDING_SIGNALS:
            container.end(STOPPED)
            await _final_status(container)  # Until its end is on disk, a crash would launch it.
        else:
            raise Error(f"{name} is {container.state}, so it has no process to signal yet")

    async def files(self, ref: str) -> socket.socket:
        return await self.engine.copy_workers.open(await self._find(ref))

    async def remove(self, ref: str, force: bool = False) -> None:
        container = await self._find(ref)
        if not force and not container.record.outcome:
            name, state = container.record.name, container.state
            raise Error(f"{name} is {state}; stop it first, or remove it with -f")
        await self.engine.remover.remove(container)
        self.engine.lifecycle.deferrals.hasten()

    async def prune(
        self,
        all_images: bool = False,
        *,
        all_users: bool = False,
        older_than: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        engine = self.engine
        if all_users:
            self._require_root("prune for all users; leave out --all-users")
        before = None if older_than is None else time.time() - older_than
        containers = [
            each
            for each in engine.index
            if each.has_ended and not engine.owners.has(each)
            if all_users or each.is_owned_by(self._principal)
            if before is None or (each.record.outcome and each.record.outcome.finished < before)
        ]
        if not dry_run:
            removals = [engine.remover.begin(each) for each in containers]
            await wait_for_all(removals, None)
            for removal in removals:
                await removal.wait()
        engine.check_open()
        ids = [each.id for each in containers]
        pruning = engine.images.prune(
            all_images,
            self._principal,
            all_users=all_users,
            before=before,
            dry_run=dry_run,
            leaving=ids,
        )
        images, freed = await engine.tasks.start(pruning).wait()
        engine.lifecycle.deferrals.hasten()
        return Pruned(containers=ids, images=images, freed=freed)

    async def containers(self, all: bool = False) -> list[Status]:
        index = self.engine.index
        return [
            each.status()
            for each in (index if all else index.live.values())
            if each.is_accepted and each.is_open_to(self._principal)
        ]

    async def stats(self, ref: str) -> Usage:
        return await usage.current(await self._find(ref))

    async def last_event(self, before: float | None = None) -> int:
        return self.engine.journal.last_before(None if before is None else timestamp(before))

    def events(self, after: int, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        return self.engine.journal.read(after, follow, self._principal)

    async def gpus(self) -> list[Gpu]:
        gpus: list[Gpu] = list((await resources(self.engine.hooks))["gpus"])
        await self.engine.hooks.survey(Isolator.describe_gpus, gpus)
        return [replace(gpu, holders=list(map(self._named, gpu.holders))) for gpu in gpus]

    async def gpu_queue(self) -> list[Status]:
        engine = self.engine
        waiting = [
            each
            for each in engine.index.live.values()
            if each.state is State.QUEUED and each.record.spec.resources.gpus
            if not engine.admission.holds(each)
        ]
        return [self._seen(each) for each in sorted(waiting, key=engine.admission.place_of)]

    async def usage(self, borders: list[float]) -> list[GpuTime]:
        if borders != sorted(borders):
            raise Error("the borders of the periods must be in ascending order")
        return self.engine.ledger.report(borders)

    async def drain_gpus(self, gpus: list[str], *, drained: bool) -> None:
        self._require_root(f"{'drain' if drained else 'resume'} the GPUs of a shared agent")
        self.engine.check_open()
        if not await self.engine.hooks.run(Isolator.drain_gpus, gpus, drained):
            raise Error("there is no GPU pool, since --isolation leaves out its isolator")

    async def pull(
        self, image: str, *, environment: Mapping[str, str] = {}
    ) -> AsyncGenerator[list[LayerProgress] | Image, None]:
        images, principal = self.engine.images, self._principal
        reference = await read_reference(image, principal)
        async with aclosing(images.pull(reference, environment, principal)) as steps:
            async for step in steps:
                if isinstance(step, list):
                    yield step
                else:
                    yield describe(images, step, images.names_of(step, principal), name_of(ROOT))

    async def images(self) -> list[Image]:
        images = self.engine.images
        stored = images.images(self._principal)
        return [describe(images, image, names, name_of(ROOT)) for image, names in stored]

    async def remove_image(self, ref: str) -> int:
        self.engine.check_open()
        return await self.engine.tasks.start(self.engine.images.remove(ref, self._principal)).wait()

    async def _find(self, ref: str) -> ManagedContainer:
        """The one way from a caller's words to a container."""
        self.engine.check_open()
        container = self.engine.index.find(ref, self._principal)
        await container.until(lambda: container.phase is not Phase.SUBMITTED)
        if not container.is_accepted:
            raise not_found(ref)
        return container

    def _require_root(self, action: str) -> None:
        if self._principal is not ROOT:
            raise Error(f"only root may {action}")

    def _seen(self, container: ManagedContainer) -> Status:
        """Its status, or as much as another user may see of one that waits."""
        if container.is_open_to(self._principal):
            return container.status()
        return Status(
            id=container.id,
            name="",
            state=container.state,
            message=self.engine.waiting_reason(container),
            owner=container.record.owner,
            created=timestamp(container.record.created),
        )

    def _named(self, holder: Holder) -> Holder:
        if (container := self.engine.index.get(holder.id)) is None:
            return holder
        record = container.record
        since = timestamp(record.mark.started) if record.mark else None
        name = record.name if container.is_open_to(self._principal) else None
        return replace(holder, name=name, owner=record.owner, since=since)


async def _final_status(container: ManagedContainer) -> Status:
    await container.until(lambda: container.has_ended)
    return container.status()


def _identify_caller(pid: int | None) -> Identity | None:
    try:
        return identify(pid) if pid else None
    except ProcessLookupError:
        raise Error("the calling process has ended") from None
