"""The engine's parts, its start and end, and the task that it gives each container."""

import itertools
import logging
import os
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from typing import Any

import anyio

from asynccontainer.auth import permissions
from asynccontainer.auth.principal import user_name
from asynccontainer.auth.quotas import Quotas
from asynccontainer.engine import outcomes, recovery, restarts
from asynccontainer.engine.admission import Queue
from asynccontainer.engine.container import STOPPED, ManagedContainer
from asynccontainer.engine.copy import CopyWorkers
from asynccontainer.engine.events import Journal
from asynccontainer.engine.index import ContainerIndex, not_found
from asynccontainer.engine.launcher import Launcher
from asynccontainer.engine.lifecycle import Lifecycle
from asynccontainer.engine.owners import OwnerWatch, StepWatch, is_outlived
from asynccontainer.engine.prewarm import Prewarmed
from asynccontainer.engine.provisioning import Provisioner
from asynccontainer.engine.removal import Remover
from asynccontainer.engine.store.ledger import Ledger
from asynccontainer.engine.store.record import Record
from asynccontainer.engine.store.store import Store, StoreError
from asynccontainer.errors import Error, LaunchError, SettingsError, SpecError
from asynccontainer.images.store import ImageStore
from asynccontainer.isolators import Host
from asynccontainer.isolators.catalog import CONTAINERIZERS, load_containerizer, load_isolators
from asynccontainer.isolators.host import HostIsolator
from asynccontainer.isolators.open_files import OpenFiles
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.linux.process import identify
from asynccontainer.scheduler.accounting import Accounts
from asynccontainer.settings import Settings
from asynccontainer.status import State
from asynccontainer.tasks import Notifier, Tasks, settle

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
        self._index = ContainerIndex()
        self._launcher = Launcher(self.place)
        self._images = ImageStore(settings)
        self._step = StepWatch(settings)
        self._callers = OwnerWatch(self._outlived_caller, self._step)
        self._journal = Journal(settings.state_dir / "events")
        self._one_ended = Notifier()
        self._one_moved = Notifier()
        self._store: Store | None = None
        self._host_isolator: HostIsolator | None = None
        self._lifecycle: Lifecycle | None = None
        self._is_closing = False

    async def start(self, head_start: Prewarmed | None = None) -> None:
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
        hooks = HookRunner(isolators, self._tasks)
        hooks.containerizer = cache(partial(load_containerizer, make_host=make_host))
        self._queue = Queue(hooks, self._accounts)
        provisioner = Provisioner(self._images, store)
        self._files = CopyWorkers(self._launcher, hooks, self._tasks)
        self._remover = Remover(
            store, provisioner, self._index, self._callers, self._tasks, self._files
        )
        self._lifecycle = Lifecycle(
            store, hooks, self._queue, self._launcher, self._callers, provisioner, self.ledger
        )
        self._sequence = itertools.count(records[-1].sequence + 1 if records else 1)
        await hooks.phase("resources", among=[each for each in isolators if not each._is_lazy])
        with suppress(Error):
            await self._launcher.ready()

        self._containers.mkdir(0o700, exist_ok=True)
        containers = [self._enrol(record, recovery.state_of(record)) for record in records]
        last_events = self._journal.open()
        for container in containers:
            self._journal.resume(container, last_events.get(container.id))
            container.is_accepted = True
            provisioner.restore(container)
            recovery.adopt(container)
            if not container.record.outcome:
                self._accounts.enter(container.workload)
            if container.is_reserved:
                self._accounts.hold(container.workload, Fraction(container.record.gpu_size))
        self._images.open()
        workloads = [container.workload for container in containers if not container.record.cleaned]
        await hooks.phase("recover", workloads)
        for name in filter(states.get, CONTAINERIZERS):
            await hooks.phase("recover", workloads, among=[hooks.containerizer(name)])
        await recovery.remove_orphans(self._containers, {container.id for container in containers})
        for container in containers:
            if container.record.removed:
                self._index.discard(container)
            if not container.record.outcome and is_outlived(container.record):
                container.end(STOPPED)
            self._callers.add(container)
            self._tasks.background(self._drive(container))
        await recovery.settle(containers)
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
        for container in self._index:
            container.detach()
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
            container.state is not State.RUNNING
            or restarts.is_possible(container.record)
            # Only an engine brings a dead MPS daemon back.
            or bool((gpus := container.record.spec.resources.gpus) and gpus.mps)
            # Only an engine restores flushed nftables rules, or a killed user-network helper.
            or container.record.spec.network == "bridge"
            for container in reversed(self._index.live.values())
        )

    async def next_transition(self) -> None:
        """Wait until a container is added, refused or changes its state."""
        await self._one_moved.next()

    def is_members(self, id: str) -> bool:
        container = self._index.get(id)
        return container is not None and container.record.member is not None

    def is_idle(self) -> bool:
        return not self._index.live

    async def idle(self) -> None:
        await self._one_ended.until(self.is_idle)

    async def end_with_step(self) -> None:
        """Wait until the Slurm step has ended, and then end every container."""
        await self._step.wait()
        self._queue.is_paused = True
        for container in list(self._index.live.values()):
            container.end(STOPPED)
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

    def _enrol(self, record: Record, state: State) -> ManagedContainer:
        container = ManagedContainer(
            record, state, self._containers, self._parts.store, self._advanced
        )
        self._index.add(container)
        self._one_moved.fire()
        return container

    def _advanced(self, container: ManagedContainer) -> None:
        self._journal.note(container)
        self._one_moved.fire()
        if container.has_ended:
            self._index.live.pop(container.id, None)
            self._one_ended.fire()

    async def _find(self, ref: str) -> ManagedContainer:
        self._check_open()
        container = self._index.find(ref)
        await container.until(lambda: container.is_accepted or container.refusal)
        if container.refusal:
            raise not_found(ref)
        return container

    async def _accept(self, container: ManagedContainer) -> None:
        self._launcher.prefork()
        try:
            self._step.check(container.record.spec)
            self._step.bind(container.record)
            self._accounts.check_new(container.workload)
            self._accounts.enter(container.workload)
            if member := container.record.member:
                permissions.check(container.workload, self.quotas.of(member))
            await self._parts.provisioner.take_from_store(container)
            await self._parts.check(container)
            self._accounts.check_size(container.workload, Fraction(container.record.gpu_size))
            await container.save(self._parts.store)
        except Exception as error:
            if not isinstance(error, Error):  # Its caller must be answered even so.
                log.exception("the checks of %s failed", container.record.name)
            if isinstance(error, StoreError):
                with suppress(StoreError):  # Or the next engine would run what was refused.
                    await self._parts.store.delete(container.id)
            self._index.discard(container)
            self._accounts.leave(container.workload)
            self._parts.hooks.forget(container.workload)
            self._parts.provisioner.release(container)
            self._one_ended.fire()
            self._one_moved.fire()
            container.record.outcome, container.state = (
                outcomes.failed(str(error)),
                State.TERMINATED,
            )
            plain = error if isinstance(error, SpecError | SettingsError) else None
            container.refusal = plain or LaunchError(container.status())
            container.changed.fire()
            return
        container.is_accepted = True
        self._journal.note(container)
        container.changed.fire()
        self._callers.add(container)
        await self._drive(container)

    async def _drive(self, container: ManagedContainer) -> None:
        record = container.record
        if not record.cleaned:
            await self._parts.drive(container)
        is_abandoned = record.lifetime == "removed" and not self._callers.is_present(container)
        if record.removed:
            await self._remover.delete(container)
        elif is_abandoned:
            await self._remove_abandoned(container)

    async def _remove_abandoned(self, container: ManagedContainer) -> None:
        try:
            await self._remover.remove(container)
        except Error:
            if not self._is_closing:  # Otherwise the next engine removes it.
                raise

    def _outlived_caller(self, container: ManagedContainer) -> None:
        if container.record.lifetime == "tied" or container.has_ended:
            container.end(STOPPED)
            self._tasks.background(self._remove_abandoned(container))

    async def _finish_passing_work(self) -> None:
        """End what was tied to this process, and leave nothing half done that could be whole."""
        containers = list(self._index)
        removals = [
            self._tasks.background(self._remover.remove_once_accepted(container))
            for container in containers
            if container.record.caller == self._identity and container.record.lifetime == "tied"
        ]
        with anyio.move_on_after(_CLOSING_SECONDS):
            for container in containers:
                while not container.refusal and (
                    container.state in _PASSING_STATES or not container.is_accepted
                ):
                    await container.changed.next()
        await settle(
            removals + [container.removal for container in containers if container.removal],
            _CLOSING_SECONDS,
        )
