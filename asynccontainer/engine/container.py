"""One container as the engine holds it: its record, its state now, and who waits on it."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import anyio

from asynccontainer.engine import gpu_limits, restarts
from asynccontainer.engine.admission import Ticket
from asynccontainer.engine.backpressure import Backpressure
from asynccontainer.engine.deferrals import Deferral
from asynccontainer.engine.store.directory import ContainerDirectory
from asynccontainer.engine.store.record import Record
from asynccontainer.engine.store.store import Store
from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.engine.transitions import Event, advance
from asynccontainer.errors import Error
from asynccontainer.isolators import Verdict, Workload
from asynccontainer.status import LayerProgress, Reason, State, Status, timestamp
from asynccontainer.tasks import Notifier, log

_LAST_PATIENCE_SECONDS = 30
STOPPED = Verdict(reason=Reason.STOPPED, message="")


class ManagedContainer:
    def __init__(
        self,
        record: Record,
        state: State,
        containers_dir: Path,
        store: Store,
        on_advance: Callable[["ManagedContainer"], None],
    ) -> None:
        self.record = record
        self.id = record.id
        self.state = state
        self.folder = ContainerDirectory(containers_dir / record.id)
        self.workload = Workload(
            id=record.id,
            name=record.name,
            spec=record.spec,
            folder=self.folder.path,
            _states=record.states,
            checkpoint=partial(self.save, store),
            gpus=record.gpus,
            member=record.member,
            address=record.address,
            ports=record.ports,
            _warn=self.warn,
        )
        self.changed = Notifier()
        self.is_accepted = False
        self.refusal: Error | None = None
        # The caller's, held only until the image and the sandbox are there. It may have secrets.
        self.environment: Mapping[str, str] | None = None
        self.progress: list[LayerProgress] = []
        # What it waits for while it is provisioning.
        self.note: str | None = None
        self.ticket: Ticket | None = None
        self.deferral: Deferral | None = None
        # When it began to wait for its present attempt, which a deferral does not start afresh.
        self.first_wait: float | None = None
        self.supervisor: Supervisor | None = None
        # Why it was told to end.
        self.verdict: Verdict | None = None
        # Covers the way to the start mark, where a stop simply breaks off.
        self.launching: anyio.CancelScope | None = None
        self.removal: asyncio.Task[None] | None = None
        self.backpressure = Backpressure(record.readers, self._save_readers)
        # The size that its terminal starts with.
        self.window: tuple[int, int] | None = None
        self.warnings: list[str] = []
        # Admitted, or adopted alive, and not released since.
        self.is_reserved = False
        # The try and the state of its last event.
        self.told: tuple[int, State] | None = None
        self._store = store
        self._on_advance = on_advance
        self._is_detached = False

    async def save(self, store: Store) -> None:
        self.record.gpus = self.workload.gpus
        self.record.address, self.record.ports = self.workload.address, self.workload.ports
        await store.save(self.record)

    def _save_readers(self) -> None:
        if self.is_accepted and not self.record.outcome:
            self._store.save_soon(self.record)

    def offer(self, environment: Mapping[str, str]) -> None:
        """Each submission brings one, so a caller can give it to the next engine too."""
        record = self.record
        may_fetch = record.spec.fetch and (self.state is State.PROVISIONING or self.deferral)
        if ((record.spec.image and not record.image) or may_fetch) and not record.outcome:
            self.environment = environment
            self.changed.fire()

    def advance(self, event: Event) -> None:
        self.state = advance(self.state, event)
        self._on_advance(self)
        self.changed.fire()

    def end(self, verdict: Verdict, grace: float = 0) -> None:
        """Have it end, in whatever state it is. The first verdict stands."""
        if self.record.outcome:
            return
        if verdict.reason is Reason.STOPPED:
            self.forbid_restart()
        self.verdict = self.verdict or verdict
        if self.launching:
            self.launching.cancel()
        elif self.supervisor:
            self.supervisor.stop(grace, self.verdict.reason or Reason.STOPPED)
            if self.record.member:  # It shares pipes with its supervisor, and can make that hang.
                self.supervisor.kill_later(grace + _LAST_PATIENCE_SECONDS)

    def forbid_restart(self) -> None:
        if restarts.is_possible(self.record):
            self.record.is_last_attempt = True
            if self.is_accepted:  # So that not even a reboot within the grace brings it back.
                self._store.save_soon(self.record)

    async def next_change(self) -> None:
        """For callers, who must not wait on an engine that has gone."""
        if not self._is_detached:
            await self.changed.next()
        if self._is_detached and not self.has_ended:
            raise Error("the engine has been closed")

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next_change()

    def detach(self) -> None:
        """Let go of it, as the engine closes."""
        self._is_detached = True
        if self.supervisor:
            self.supervisor.close()
        self.changed.fire()

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            log.warning("%s: %s", self.record.name, text)
            self.warnings.append(text)

    @property
    def has_ended(self) -> bool:
        return self.state is State.TERMINATED

    @property
    def must_wait(self) -> bool:
        return self.state is State.QUEUED and self.ticket is not None and self.ticket.must_wait

    @property
    def is_deferred(self) -> bool:
        return self.state is State.QUEUED and self.deferral is not None and self.deferral.is_pending

    @property
    def has_process(self) -> bool:
        """Whether its command has been told to start, and is not known to have ended."""
        return bool(self.supervisor) and not self.launching and self.state is not State.DESTROYING

    @property
    def waits_in_line(self) -> bool:
        """It has to wait, and will: a `queue_timeout` of 0 fails instead."""
        return (self.must_wait or self.is_deferred) and self.record.spec.queue_timeout != 0

    def status(self) -> Status:
        record = self.record
        outcome = record.outcome if self.has_ended else None
        ran = record.outcome.ran if record.outcome else self.state is State.RUNNING
        message = outcome.message if outcome else restarts.describe(record)
        started = record.mark.started if record.mark and ran else record.previous_start
        is_in_line = self.state is State.QUEUED and not self.is_reserved
        if self.must_wait and self.ticket:
            message = self.ticket.line.message
        elif self.is_deferred and self.deferral:
            message = self.deferral.message
        elif self.state is State.PROVISIONING:
            message = self.note or message
        stall = self.supervisor.message if self.supervisor else None
        messages = [message, stall, record.damage, *self.warnings]
        return Status(
            id=record.id,
            name=record.name,
            state=self.state,
            reason=outcome.reason if outcome else None,
            exit_code=outcome.exit_code if outcome else None,
            signal=outcome.signal if outcome else None,
            message="; ".join(dict.fromkeys(filter(None, messages))) or None,
            exec_error=outcome.exec_error if outcome else None,
            # A waiting container may hold some for an instant, until another isolator says no.
            gpus=[] if is_in_line else list(self.workload.gpus),
            gpu_limits=gpu_limits.describe(record.spec.resources.gpus, self.workload.gpus),
            pid=self.workload.pid if self.state is State.RUNNING else None,
            owner=record.owner,
            image=record.spec.image,
            progress=self.progress,
            labels=dict(record.spec.labels),
            address=self.workload.address,
            ports=[dict(port) for port in self.workload.ports],
            restarts=record.restarts,
            created=timestamp(record.created),
            started=timestamp(started) if started else None,
            finished=timestamp(outcome.finished) if outcome else None,
            usage=record.usage if outcome else None,
        )
