"""The engine: what callers can ask of it."""

import asyncio
import re
import signal as signals
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from asynccontainer.auth.principal import Member
from asynccontainer.engine import pool as gpus
from asynccontainer.engine import restarts, usage
from asynccontainer.engine.container import STOPPED
from asynccontainer.engine.core import Core
from asynccontainer.engine.exec import open_exec, open_input
from asynccontainer.engine.index import is_open_to, uid_of
from asynccontainer.engine.logs import Reader, read_log
from asynccontainer.engine.prewarm import Prewarmed
from asynccontainer.engine.provisioning import describe
from asynccontainer.engine.service import MemberService
from asynccontainer.engine.store import clock
from asynccontainer.engine.store.record import Record
from asynccontainer.engine.store.store import StoreError
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.images.store import read_reference
from asynccontainer.linux import kernel
from asynccontainer.linux.process import Identity, identify
from asynccontainer.protocol.methods import Lifetime, Service
from asynccontainer.settings import Settings
from asynccontainer.spec import Spec
from asynccontainer.spec.execs import ExecRequest
from asynccontainer.status import (
    Event,
    Gpu,
    GpuTime,
    Image,
    LayerProgress,
    LogChunk,
    Pruned,
    State,
    Status,
    Usage,
    timestamp,
)
from asynccontainer.tasks import finish

_ID = re.compile(r"[0-9a-f]{12}")
_ENDING_SIGNALS = (signals.SIGKILL, signals.SIGTERM, signals.SIGINT, signals.SIGQUIT)


@asynccontextmanager
async def open_engine(
    settings: Settings, head_start: Prewarmed | None = None
) -> AsyncIterator["Engine"]:
    """Recover, and give the engine. The caller holds the state directory's lock.

    A caller that expects a launch at once has taken a `head_start`.
    """
    if shortcoming := kernel.shortcoming(kernel.ENGINE_CALLS):
        raise Error(shortcoming)
    engine = Engine(settings)
    try:
        await finish(engine.start(head_start))
        yield engine
    finally:
        await finish(engine.close())


class Engine(Core):
    """A `Service`. A method with a `member` gives or touches only what is open to that one."""

    def serving(self, member: Member | None) -> Service:
        return MemberService(self, self._index, member) if member else self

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
        member: Member | None = None,
    ) -> Status:
        uid = member.uid if member else None
        self._index.check_id(id, uid)
        container = self._index.get(id)
        if container is None:
            if not _ID.fullmatch(id):
                raise Error(f"a container's id is 12 hexadecimal digits, not {id[:80]!r}")
            self._check_open()
            record = Record(
                id=id,
                sequence=next(self._sequence),
                name=self._index.name_for(spec, id, uid),
                spec=spec,
                owner=member.name if member else self._owner,
                member=member,
                created=time.time(),
                lifetime=lifetime,
                caller=None if lifetime == "kept" else _identify_caller(caller),
            )
            clock.now(record)
            container = self._enrol(record, State.PROVISIONING)
            container.window = window
            if attached:
                container.backpressure.expect(caller)
            self._tasks.background(self._accept(container))
        container.offer(environment)
        await container.until(lambda: container.is_accepted or container.refusal)
        if container.refusal:
            raise container.refusal
        return container.status()

    async def launched(self, ref: str) -> Status:
        container = await self._find(ref)
        await container.until(
            lambda: (
                container.state is State.RUNNING
                or container.has_ended
                or container.waits_in_line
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
        container = await self._find(ref)
        await container.until(lambda: container.has_ended)
        return container.status()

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

    async def reader(self, id: str, pid: int, offset: int) -> Reader:
        """A hold on the container's log for a client's process, which the agent moves along."""
        return Reader(await self._find(id), pid, offset)

    async def exec(self, ref: str, request: ExecRequest) -> socket.socket:
        return await open_exec(await self._find(ref), request)

    async def input(self, ref: str, once: bool) -> socket.socket:
        container = await self._find(ref)
        line = await open_input(container, once)
        if once and restarts.is_possible(container.record):
            try:
                with suppress(StoreError):  # The store tries again.
                    await container.save(self._parts.store)
            except BaseException:
                line.close()
                raise
        return line

    async def stop(self, ref: str, grace: float | None = None) -> Status:
        container = await self._find(ref)
        container.end(STOPPED, container.record.spec.stop_grace if grace is None else grace)
        await container.until(lambda: container.has_ended)
        return container.status()

    async def cancel(self, refs: list[str], *, member: Member | None = None) -> list[str]:
        self._check_open()
        containers = {}
        for ref in refs:
            with suppress(NotFoundError):
                container = self._index.find(ref, member.uid if member else None)
                if (
                    container.is_accepted
                    and not container.record.outcome
                    and not container.has_process
                ):
                    containers[ref] = container
        # Nothing is awaited until all have their verdict, so none can take another's place.
        for container in containers.values():
            container.end(STOPPED)
        for container in containers.values():
            await container.until(lambda: container.has_ended)  # noqa: B023
        return list(containers)

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        container = await self._find(ref)
        name = container.record.name
        if not 0 < signal < signals.NSIG:
            raise Error(f"{signal} is not the number of a signal")
        if container.record.outcome:
            raise Error(f"{name} has already ended")
        if container.supervisor and container.has_process:
            if forwarded and signal in _ENDING_SIGNALS:
                container.forbid_restart()
            # A terminal sends its keys' signals to the whole process group, as `sh -c` expects.
            to_group = forwarded and signal in (signals.SIGINT, signals.SIGQUIT)
            if not (to_group and container.supervisor.tell("signal", number=signal, group=True)):
                container.supervisor.send_signal(signal)
        elif signal in _ENDING_SIGNALS:
            # Until its end is on disk, a crash would have it launched after all.
            await self.stop(container.id, grace=0)
        else:
            raise Error(f"{name} is {container.state}, so it has no process to signal yet")

    async def files(self, ref: str) -> socket.socket:
        return await self._files.open(await self._find(ref))

    async def remove(self, ref: str, force: bool = False) -> None:
        container = await self._find(ref)
        if not force and not container.record.outcome:
            raise Error(
                f"{container.record.name} is {container.state}; stop it first, or remove it with -f"
            )
        await self._remover.remove(container)
        self._parts.deferrals.hasten()

    async def prune(
        self,
        all_images: bool = False,
        *,
        all_users: bool = False,
        older_than: float | None = None,
        dry_run: bool = False,
        member: Member | None = None,
    ) -> Pruned:
        if all_users and member:
            raise Error("only root may prune for all users; leave out --all-users")
        before = None if older_than is None else time.time() - older_than
        containers = [
            container
            for container in self._index
            if container.has_ended and not self._callers.is_present(container)
            if all_users or uid_of(container) == (member.uid if member else None)
            if before is None
            or (container.record.outcome and container.record.outcome.finished < before)
        ]
        if not dry_run:
            await asyncio.gather(*map(self._remover.remove, containers))
        self._check_open()
        pruning = self._images.prune(
            all_images,
            member,
            all_users=all_users,
            before=before,
            dry_run=dry_run,
            leaving=[container.id for container in containers],
        )
        images, freed = await asyncio.shield(self._tasks.start(pruning))
        self._parts.deferrals.hasten()
        return Pruned(
            containers=[container.id for container in containers], images=images, freed=freed
        )

    async def containers(self, all: bool = False, *, member: Member | None = None) -> list[Status]:
        containers = self._index if all else self._index.live.values()
        return [
            container.status()
            for container in containers
            if container.is_accepted and is_open_to(container, member)
        ]

    async def stats(self, ref: str) -> Usage:
        return await usage.current(self._parts.hooks, await self._find(ref))

    async def last_event(self, before: float | None = None) -> int:
        return self._journal.last_before(None if before is None else timestamp(before))

    def events(
        self, after: int, *, follow: bool = True, member: Member | None = None
    ) -> AsyncGenerator[Event, None]:
        return self._journal.read(after, follow, member.uid if member else None)

    async def gpus(self, *, member: Member | None = None) -> list[Gpu]:
        return await gpus.report(self._parts.hooks, self._index, member)

    async def gpu_queue(self, *, member: Member | None = None) -> list[Status]:
        return gpus.queue(self._index, self._queue, member)

    async def usage(self, borders: list[float]) -> list[GpuTime]:
        if borders != sorted(borders):
            raise Error("the borders of the periods must be in ascending order")
        return self.ledger.report(borders)

    async def drain_gpus(self, gpus: list[str], *, drained: bool) -> None:
        self._check_open()
        if not self._parts.hooks.implementers("_drain"):
            raise Error("there is no GPU pool, since --isolation leaves out its isolator")
        await self._parts.hooks.phase("_drain", gpus, drained)

    async def pull(
        self, image: str, *, environment: Mapping[str, str] = {}, member: Member | None = None
    ) -> AsyncGenerator[list[LayerProgress] | Image, None]:
        reference = await read_reference(image, member)
        async with aclosing(self._images.pull(reference, environment, member)) as steps:
            async for step in steps:
                if isinstance(step, list):
                    yield step
                else:
                    names = self._images.names_of(step, member)
                    yield describe(self._images, step, names, self._owner)

    async def images(self, *, member: Member | None = None) -> list[Image]:
        stored = self._images.images(member)
        return [describe(self._images, image, names, self._owner) for image, names in stored]

    async def remove_image(self, ref: str, *, member: Member | None = None) -> int:
        self._check_open()
        return await asyncio.shield(self._tasks.start(self._images.remove(ref, member)))


def _identify_caller(pid: int | None) -> Identity | None:
    try:
        return identify(pid) if pid else None
    except ProcessLookupError:
        raise Error("the calling process has ended") from None
