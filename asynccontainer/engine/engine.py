"""The engine: what callers can ask of it."""

import asyncio
import re
import signal as signals
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from asynccontainer.engine import restarts
from asynccontainer.engine.access import open_exec, open_input
from asynccontainer.engine.core import Core
from asynccontainer.engine.head_start import HeadStart
from asynccontainer.engine.job import STOPPED
from asynccontainer.engine.members import MemberService
from asynccontainer.engine.provisioning import describe
from asynccontainer.engine.reports import gpus, usage
from asynccontainer.engine.reports.output import Reader, read_log
from asynccontainer.engine.roster import is_open_to, uid_of
from asynccontainer.engine.service import Lifetime, Service
from asynccontainer.engine.storage import clock
from asynccontainer.engine.storage.record import Record
from asynccontainer.engine.storage.store import StoreError
from asynccontainer.engine.tasks import finish
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.images.store import read_reference
from asynccontainer.linux import kernel
from asynccontainer.linux.process import Identity, identify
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
from asynccontainer.userns.members import Member

_ID = re.compile(r"[0-9a-f]{12}")
_ENDING_SIGNALS = (signals.SIGKILL, signals.SIGTERM, signals.SIGINT, signals.SIGQUIT)


@asynccontextmanager
async def open_engine(
    settings: Settings, head_start: HeadStart | None = None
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
        return MemberService(self, self._roster, member) if member else self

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
        self._roster.check_id(id, uid)
        job = self._roster.get(id)
        if job is None:
            if not _ID.fullmatch(id):
                raise Error(f"a container's id is 12 hexadecimal digits, not {id[:80]!r}")
            self._check_open()
            record = Record(
                id=id,
                sequence=next(self._sequence),
                name=self._roster.name_for(spec, id, uid),
                spec=spec,
                owner=member.name if member else self._owner,
                member=member,
                created=time.time(),
                lifetime=lifetime,
                caller=None if lifetime == "kept" else _identify_caller(caller),
            )
            clock.now(record)
            job = self._enrol(record, State.PROVISIONING)
            job.window = window
            if attached:
                job.holds.expect(caller)
            self._tasks.background(self._accept(job))
        job.offer(environment)
        await job.until(lambda: job.is_accepted or job.refusal)
        if job.refusal:
            raise job.refusal
        return job.status()

    async def launched(self, ref: str) -> Status:
        job = await self._find(ref)
        await job.until(
            lambda: (
                job.state is State.RUNNING
                or job.has_ended
                or job.waits_in_line
                or job.record.previous
            )
        )
        return job.status()

    async def status(self, ref: str) -> Status:
        return (await self._find(ref)).status()

    async def changes(self, ref: str) -> AsyncGenerator[Status, None]:
        job = await self._find(ref)
        told = None
        while True:
            status = job.status()
            if status == told:
                await job.next_change()
                continue
            yield (told := status)
            if status.state is State.TERMINATED:
                return

    async def wait(self, ref: str) -> Status:
        job = await self._find(ref)
        await job.until(lambda: job.has_ended)
        return job.status()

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
        job = await self._find(ref)
        line = await open_input(job, once)
        if once and restarts.is_possible(job.record):
            try:
                with suppress(StoreError):  # The store tries again.
                    await job.save(self._parts.store)
            except BaseException:
                line.close()
                raise
        return line

    async def stop(self, ref: str, grace: float | None = None) -> Status:
        job = await self._find(ref)
        job.end(STOPPED, job.record.spec.stop_grace if grace is None else grace)
        await job.until(lambda: job.has_ended)
        return job.status()

    async def cancel(self, refs: list[str], *, member: Member | None = None) -> list[str]:
        self._check_open()
        jobs = {}
        for ref in refs:
            with suppress(NotFoundError):
                job = self._roster.find(ref, member.uid if member else None)
                if job.is_accepted and not job.record.outcome and not job.has_process:
                    jobs[ref] = job
        # Nothing is awaited until all have their verdict, so none can take another's place.
        for job in jobs.values():
            job.end(STOPPED)
        for job in jobs.values():
            await job.until(lambda: job.has_ended)  # noqa: B023
        return list(jobs)

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        job = await self._find(ref)
        name = job.record.name
        if not 0 < signal < signals.NSIG:
            raise Error(f"{signal} is not the number of a signal")
        if job.record.outcome:
            raise Error(f"{name} has already ended")
        if job.supervisor and job.has_process:
            if forwarded and signal in _ENDING_SIGNALS:
                job.forbid_restart()
            # A terminal sends its keys' signals to the whole process group, as `sh -c` expects.
            to_group = forwarded and signal in (signals.SIGINT, signals.SIGQUIT)
            if not (to_group and job.supervisor.tell("signal", number=signal, group=True)):
                job.supervisor.send_signal(signal)
        elif signal in _ENDING_SIGNALS:
            # Until its end is on disk, a crash would have it launched after all.
            await self.stop(job.id, grace=0)
        else:
            raise Error(f"{name} is {job.state}, so it has no process to signal yet")

    async def files(self, ref: str) -> socket.socket:
        return await self._files.open(await self._find(ref))

    async def remove(self, ref: str, force: bool = False) -> None:
        job = await self._find(ref)
        if not force and not job.record.outcome:
            raise Error(f"{job.record.name} is {job.state}; stop it first, or remove it with -f")
        await self._remover.remove(job)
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
        jobs = [
            job
            for job in self._roster
            if job.has_ended and not self._callers.is_present(job)
            if all_users or uid_of(job) == (member.uid if member else None)
            if before is None or (job.record.outcome and job.record.outcome.finished < before)
        ]
        if not dry_run:
            await asyncio.gather(*map(self._remover.remove, jobs))
        self._check_open()
        pruning = self._images.prune(
            all_images,
            member,
            all_users=all_users,
            before=before,
            dry_run=dry_run,
            leaving=[job.id for job in jobs],
        )
        images, freed = await asyncio.shield(self._tasks.start(pruning))
        self._parts.deferrals.hasten()
        return Pruned(containers=[job.id for job in jobs], images=images, freed=freed)

    async def containers(self, all: bool = False, *, member: Member | None = None) -> list[Status]:
        jobs = self._roster if all else self._roster.live.values()
        return [job.status() for job in jobs if job.is_accepted and is_open_to(job, member)]

    async def stats(self, ref: str) -> Usage:
        return await usage.current(self._parts.hooks, await self._find(ref))

    async def last_event(self, before: float | None = None) -> int:
        return self._journal.last_before(None if before is None else timestamp(before))

    def events(
        self, after: int, *, follow: bool = True, member: Member | None = None
    ) -> AsyncGenerator[Event, None]:
        return self._journal.read(after, follow, member.uid if member else None)

    async def gpus(self, *, member: Member | None = None) -> list[Gpu]:
        return await gpus.report(self._parts.hooks, self._roster, member)

    async def gpu_queue(self, *, member: Member | None = None) -> list[Status]:
        return gpus.queue(self._roster, self._queue, member)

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
