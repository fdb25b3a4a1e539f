"""The engine's parts, its start and end, and the task that it gives each container."""

import itertools
import logging
import os
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from typing import Any

import anyio

from asynccontainer.engine import outcomes, recovery, restarts
from asynccontainer.engine.admission import permits
from asynccontainer.engine.admission.accounts import Accounts
from asynccontainer.engine.admission.queue import Queue
from asynccontainer.engine.callers import Callers
from asynccontainer.engine.files import Files
from asynccontainer.engine.head_start import HeadStart
from asynccontainer.engine.hooks import Hooks
from asynccontainer.engine.job import STOPPED, Job
from asynccontainer.engine.launcher import Launcher
from asynccontainer.engine.lifecycle import Lifecycle
from asynccontainer.engine.loading import load_containerizer, load_isolators
from asynccontainer.engine.open_files import OpenFiles
from asynccontainer.engine.provisioning import Provisioner
from asynccontainer.engine.removal import Remover
from asynccontainer.engine.reports.journal import Journal
from asynccontainer.engine.roster import Roster, not_found
from asynccontainer.engine.step import StepWatch, is_outlived
from asynccontainer.engine.storage.ledger import Ledger
from asynccontainer.engine.storage.record import Record
from asynccontainer.engine.storage.store import Store, StoreError
from asynccontainer.engine.tasks import Pulse, Tasks, settle
from asynccontainer.errors import Error, LaunchError, SettingsError, SpecError
from asynccontainer.images.store import ImageStore
from asynccontainer.isolators import Host
from asynccontainer.isolators.catalog import CONTAINERIZERS
from asynccontainer.isolators.host import HostIsolator
from asynccontainer.linux.process import identify
from asynccontainer.settings import Settings
from asynccontainer.settings.quotas import Quotas
from asynccontainer.status import State
from asynccontainer.userns.members import user_name

log = logging.getLogger("asynccontainer")

_PASSING_STATES = (State.PREPARING, State.ISOLATING, State.DESTROYING)
_CLOSING_SECONDS = 10


class Core:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._containers = settings.state_dir / "containers"
        self._identity = identify(os.getpid())  # At the close, no descriptor may be free.
        self._owner = user_name(os.geteuid())
        self.ledger = Ledger()
        self._accounts = Accounts(settings._quotas, self.ledger.recent)
        self._tasks = Tasks()
        self._roster = Roster()
        self._launcher = Launcher(self.place)
        self._images = ImageStore(settings)
        self._step = StepWatch(settings)
        self._callers = Callers(self._outlived_caller, self._step)
        self._journal = Journal(settings.state_dir / "events")
        self._one_ended = Pulse()
        self._one_moved = Pulse()
        self._store: Store | None = None
        self._host_isolator: HostIsolator | None = None
        self._lifecycle: Lifecycle | None = None
        self._is_closing = False

    async def start(self, head_start: HeadStart | None = None) -> None:
        with suppress(Error):  # Said at the first launch. Everything else works without it.
            self._launcher.start(head_start.launcher if head_start else None)
        self._store = store = await Store.open(self._settings.state_dir)
        records, states = await store.load()
        self._step.open(records)
        await self.ledger.open(store, records)
        make_host = partial(self._host, store, states)
        self._host_isolator = HostIsolator(make_host(HostIsolator.name))
        if head_start:
            self._host_isolator.try_early(head_start.trial)  # While the other isolators load.
        isolators = load_isolators(self._settings.isolation, make_host, [self._host_isolator])
        isolators.append(OpenFiles(make_host(OpenFiles.name)))
        hooks = Hooks(isolators, self._tasks)
        hooks.containerizer = cache(partial(load_containerizer, make_host=make_host))
        self._queue = Queue(hooks, self._accounts)
        provisioner = Provisioner(self._images, store)
        self._files = Files(self._launcher, hooks, self._tasks)
        self._remover = Remover(
            store, provisioner, self._roster, self._callers, self._tasks, self._files
        )
        self._lifecycle = Lifecycle(
            store, hooks, self._queue, self._launcher, self._callers, provisioner, self.ledger
        )
        self._sequence = itertools.count(records[-1].sequence + 1 if records else 1)
        await hooks.phase("resources", among=[each for each in isolators if not each._is_lazy])
        with suppress(Error):
            await self._launcher.ready()

        self._containers.mkdir(0o700, exist_ok=True)
        jobs = [self._enrol(record, recovery.state_of(record)) for record in records]
        last_events = self._journal.open()
        for job in jobs:
            self._journal.resume(job, last_events.get(job.id))
            job.is_accepted = True
            provisioner.restore(job)
            recovery.adopt(job)
            if not job.record.outcome:
                self._accounts.enter(job.workload)
            if job.is_reserved:
                self._accounts.hold(job.workload, Fraction(job.record.gpu_size))
        self._images.open()
        workloads = [job.workload for job in jobs if not job.record.cleaned]
        await hooks.phase("recover", workloads)
        for name in filter(states.get, CONTAINERIZERS):
            await hooks.phase("recover", workloads, among=[hooks.containerizer(name)])
        await recovery.remove_orphans(self._containers, {job.id for job in jobs})
        for job in jobs:
            if job.record.removed:
                self._roster.discard(job)
            if not job.record.outcome and is_outlived(job.record):
                job.end(STOPPED)
            self._callers.add(job)
            self._tasks.background(self._drive(job))
        await recovery.settle(jobs)
        self._tasks.background(self._queue.serve())

    async def close(self) -> None:
        self._is_closing = True
        if self._lifecycle:
            self._queue.is_paused = True
            await self._finish_passing_work()
        self._images.begin_closing()
        await self._tasks.close()
        await self._images.close()
        if self._lifecycle:
            await self._lifecycle.hooks.survey("close")
        elif self._host_isolator:
            await self._host_isolator.close()
        self._callers.close()
        self._step.close()
        self._journal.close()
        for job in self._roster:
            job.detach()
        await self._launcher.close()
        if self._store:
            await self._store.close()

    @property
    def quotas(self) -> Quotas:
        return self._accounts.quotas

    def use_quotas(self, quotas: Quotas) -> None:
        """What runs goes on, and what waits is considered anew."""
        self._accounts.use(quotas)
        self._tasks.background(self._parts.hooks.survey("_apply_quotas"))
        self._queue.take_up_quotas()

    async def place(self, pid: int) -> None:
        """Have a process of ours outlive the service or the login that started the engine."""
        await self._parts.hooks.phase("_place", pid)

    def has_waiting_work(self) -> bool:
        """Whether anything needs an engine in order to go on."""
        return any(
            job.state is not State.RUNNING
            or restarts.is_possible(job.record)
            # Only an engine brings a dead MPS daemon back.
            or bool((gpus := job.record.spec.resources.gpus) and gpus.mps)
            # Only an engine restores flushed nftables rules, or a killed user-network helper.
            or job.record.spec.network == "bridge"
            for job in reversed(self._roster.live.values())
        )

    async def next_transition(self) -> None:
        """Wait until a container is added, refused or changes its state."""
        await self._one_moved.next()

    def is_members(self, id: str) -> bool:
        job = self._roster.get(id)
        return job is not None and job.record.member is not None

    def is_idle(self) -> bool:
        return not self._roster.live

    async def idle(self) -> None:
        await self._one_ended.until(self.is_idle)

    async def end_with_step(self) -> None:
        """Wait until the Slurm step has ended, and then end every container."""
        await self._step.wait()
        self._queue.is_paused = True
        for job in list(self._roster.live.values()):
            job.end(STOPPED)
        with anyio.move_on_after(_CLOSING_SECONDS):
            await self.idle()

    def _check_open(self) -> None:
        if self._is_closing:
            raise Error("the engine has been closed")

    @property
    def _parts(self) -> Lifecycle:
        assert self._lifecycle
        return self._lifecycle

    def _host(self, store: Store, states: dict[str, dict[str, Any]], name: str) -> Host:
        state = states.setdefault(name, {})
        return Host(
            _settings=self._settings,
            engine_id=store.engine_id,
            folder=self._settings.state_dir / "isolators" / name.replace("/", "-"),
            state=state,
            checkpoint=partial(store.save_isolator, name, state),
            wake=lambda: self._queue.wake(),
            start_soon=self._tasks.start_soon,
            _place=self.place,
            _quota=lambda member: self.quotas.of(member),
        )

    def _enrol(self, record: Record, state: State) -> Job:
        job = Job(record, state, self._containers, self._parts.store, self._advanced)
        self._roster.add(job)
        self._one_moved.fire()
        return job

    def _advanced(self, job: Job) -> None:
        self._journal.note(job)
        self._one_moved.fire()
        if job.has_ended:
            self._roster.live.pop(job.id, None)
            self._one_ended.fire()

    async def _find(self, ref: str) -> Job:
        self._check_open()
        job = self._roster.find(ref)
        await job.until(lambda: job.is_accepted or job.refusal)
        if job.refusal:
            raise not_found(ref)
        return job

    async def _accept(self, job: Job) -> None:
        self._launcher.stock_up()
        try:
            self._step.check(job.record.spec)
            self._step.bind(job.record)
            self._accounts.check_new(job.workload)
            self._accounts.enter(job.workload)
            if member := job.record.member:
                permits.check(job.workload, self.quotas.of(member))
            await self._parts.provisioner.take_from_store(job)
            await self._parts.check(job)
            self._accounts.check_size(job.workload, Fraction(job.record.gpu_size))
            await job.save(self._parts.store)
        except Exception as error:
            if not isinstance(error, Error):  # Its caller must be answered even so.
                log.exception("the checks of %s failed", job.record.name)
            if isinstance(error, StoreError):
                with suppress(StoreError):  # Or the next engine would run what was refused.
                    await self._parts.store.delete(job.id)
            self._roster.discard(job)
            self._accounts.leave(job.workload)
            self._parts.hooks.forget(job.workload)
            self._parts.provisioner.release(job)
            self._one_ended.fire()
            self._one_moved.fire()
            job.record.outcome, job.state = outcomes.failed(str(error)), State.TERMINATED
            plain = error if isinstance(error, SpecError | SettingsError) else None
            job.refusal = plain or LaunchError(job.status())
            job.changed.fire()
            return
        job.is_accepted = True
        self._journal.note(job)
        job.changed.fire()
        self._callers.add(job)
        await self._drive(job)

    async def _drive(self, job: Job) -> None:
        record = job.record
        if not record.cleaned:
            await self._parts.drive(job)
        is_abandoned = record.lifetime == "removed" and not self._callers.is_present(job)
        if record.removed:
            await self._remover.delete(job)
        elif is_abandoned:
            await self._remove_abandoned(job)

    async def _remove_abandoned(self, job: Job) -> None:
        try:
            await self._remover.remove(job)
        except Error:
            if not self._is_closing:  # Otherwise the next engine removes it.
                raise

    def _outlived_caller(self, job: Job) -> None:
        if job.record.lifetime == "tied" or job.has_ended:
            job.end(STOPPED)
            self._tasks.background(self._remove_abandoned(job))

    async def _finish_passing_work(self) -> None:
        """End what was tied to this process, and leave nothing half done that could be whole."""
        jobs = list(self._roster)
        removals = [
            self._tasks.background(self._remover.remove_once_accepted(job))
            for job in jobs
            if job.record.caller == self._identity and job.record.lifetime == "tied"
        ]
        with anyio.move_on_after(_CLOSING_SECONDS):
            for job in jobs:
                while not job.refusal and (job.state in _PASSING_STATES or not job.is_accepted):
                    await job.changed.next()
        await settle(removals + [job.removal for job in jobs if job.removal], _CLOSING_SECONDS)
