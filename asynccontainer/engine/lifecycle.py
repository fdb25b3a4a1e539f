"""The one task that takes a container through its states."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import anyio

from asynccontainer.engine import deferrals, longest_run, outcomes, restarts, usage
from asynccontainer.engine.admission import Queue
from asynccontainer.engine.container import STOPPED, ManagedContainer
from asynccontainer.engine.deferrals import Deferral, Deferrals
from asynccontainer.engine.launcher import Launcher, send_create_request
from asynccontainer.engine.owners import OwnerWatch
from asynccontainer.engine.provisioning import Provisioner
from asynccontainer.engine.store import clock
from asynccontainer.engine.store.directory import ContainerDirectory
from asynccontainer.engine.store.ledger import Ledger
from asynccontainer.engine.store.record import Outcome, Record, StartMark
from asynccontainer.engine.store.store import Store, StoreError
from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.engine.transitions import Event
from asynccontainer.errors import Error, HostError, SpecError, error_for
from asynccontainer.isolators import Exit, Verdict, open_files
from asynccontainer.isolators.plans import merge
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.linux.process import Identity, is_alive, open_process, send_signal
from asynccontainer.runtime.plan import LaunchPlan
from asynccontainer.status import Reason, State
from asynccontainer.tasks import log

_BUILD_SECONDS = 120
_EXIT_SECONDS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 60


@dataclass
class Lifecycle:
    store: Store
    hooks: HookRunner
    queue: Queue
    launcher: Launcher
    callers: OwnerWatch
    provisioner: Provisioner
    ledger: Ledger
    deferrals: Deferrals = field(default_factory=Deferrals)

    async def check(self, container: ManagedContainer) -> None:
        for isolator in self.hooks.serving("_refuse", container.workload):
            isolator._refuse(container.record.spec)
        enabled = [isolator.name for isolator in self.hooks.isolators]
        for name in container.record.spec.isolators:
            if name not in enabled:
                raise SpecError(
                    f"the spec has options for the isolator {name!r}, which is not turned on\n"
                    "Name it in --isolation, or take its options out."
                )
        await self.hooks.phase("check", container.workload)
        if container.record.spec.resources.gpus:
            sizes = await self.hooks.phase("_size", container.workload)
            container.record.gpu_size = str(sum(sizes.values()))

    async def _check_again(self, container: ManagedContainer) -> None:
        """The request has not changed since it was accepted, so a refusal is the host's fault."""
        try:
            await self.check(container)
        except Error as error:
            raise HostError(str(error)) from None

    async def drive(self, container: ManagedContainer) -> None:
        """From wherever it is, be that after a crash, until it is terminated and cleaned."""
        record = container.record
        try:
            while not record.outcome:
                if container.state in (State.PROVISIONING, State.QUEUED):
                    await self._launch(container)
                if record.mark:
                    await self._supervise(container, record.mark)
                if not record.outcome:
                    await self._start_over(container)
            await self._destroy(container)
        finally:
            if container.supervisor:
                container.supervisor.close()

    async def _launch(self, container: ManagedContainer) -> None:
        """Leave it with a start mark, an outcome, or another try to come."""
        if container.record.is_last_attempt:
            container.verdict = container.verdict or STOPPED
        try:
            with anyio.CancelScope() as container.launching:
                if not container.verdict:
                    if container.deferral and container.is_deferred:
                        await self._wait_for_host(container, container.deferral)
                    if not container.is_reserved:
                        await self._provision(container)
                        await self._wait_in_queue(container)
                    await self._back_off(container)
                    await self._trade_in(container)
                    container.advance(Event.ADMITTED)
                    await self._build(container)
                    container.advance(Event.BUILT)
                    await self._isolate(container)
        except Exception as error:
            if isinstance(failure := _as_error(container, error), HostError):
                _defer(container, failure)
            else:
                container.verdict = container.verdict or Verdict(
                    reason=Reason.LAUNCH_FAILED, message=str(failure)
                )
        finally:
            container.launching = None
        is_deferred = container.deferral is not None and container.deferral.is_pending
        if container.verdict or not is_deferred:
            container.environment = None
        if container.verdict or is_deferred:
            await self._break_off(container, container.verdict)
        elif container.supervisor:
            container.supervisor.tell("start")
            self.launcher.prefork_soon()

    async def _wait_for_host(self, container: ManagedContainer, deferral: Deferral) -> None:
        """Back off until the checks pass again, or the `queue_timeout` does."""
        record = container.record
        if record.waiting_since is None:
            record.waiting_since = container.first_wait or clock.now(record)
            self.store.save_soon(record)
        with anyio.move_on_after(_queue_time_left(record)):
            await self._undo(container, deferral.unclean)
            while deferral.is_pending:
                await self.deferrals.back_off(deferral)
                try:
                    await self._clear_files(container)
                    await self._check_again(container)
                except Error as error:
                    deferral.cause = str(error)
                    container.changed.fire()
                else:
                    deferral.is_pending = False
        if deferral.is_pending:
            raise _out_of_time(record, deferral.message.splitlines()[0])
        container.advance(Event.RETRIED)

    async def _provision(self, container: ManagedContainer) -> None:
        if previous := container.record.previous:
            if previous.reason is Reason.LAUNCH_FAILED:  # It may fail again before it is admitted.
                await self._back_off(container)
            await self._check_again(container)
        await self.provisioner.provide(container)
        await self.hooks.phase("provision", container.workload)
        container.advance(Event.PROVISIONED)

    async def _back_off(self, container: ManagedContainer) -> None:
        record = container.record
        if record.restart_at is not None:
            container.changed.fire()
            await anyio.sleep(restarts.seconds_left(record))
            record.restarts, record.restart_at = record.restarts + 1, None

    async def _trade_in(self, container: ManagedContainer) -> None:
        """What a restart has kept may have left the pool since, as a faulty GPU does."""
        hooks, workload = self.hooks, container.workload
        if container.record.previous and any(
            (await hooks.phase("_is_withdrawn", workload)).values()
        ):
            container.is_reserved = False
            self.ledger.charge(container.record, clock.now(container.record))
            await self._undo(container, await hooks.undo(workload))
            workload.gpus.clear()
            self.queue.wake()
            await self._check_again(container)
            await hooks.phase("provision", workload)
            await self._wait_in_queue(container)

    async def _wait_in_queue(self, container: ManagedContainer) -> None:
        record = container.record
        if (left := _queue_time_left(record)) is not None and left <= 0:
            raise _out_of_time(record, "it waited for resources for too long")
        size = Fraction(record.gpu_size)
        ticket = self.queue.enter(container.workload, record.sequence, container.changed.fire, size)
        container.ticket = ticket
        try:
            await container.changed.until(lambda: ticket.has_left or ticket.must_wait)
            if not ticket.has_left and record.waiting_since is None:
                record.waiting_since = clock.now(record)
                self.store.save_soon(record)
            with anyio.move_on_after(_queue_time_left(record)):
                await container.changed.until(lambda: ticket.has_left)
        finally:
            container.ticket = None
            self.queue.leave(ticket)
        container.first_wait, record.waiting_since = record.waiting_since, None
        if ticket.failure:
            raise ticket.failure
        container.is_reserved = ticket.admitted
        if not ticket.admitted:
            raise _out_of_time(record, ticket.line.message)

    async def _build(self, container: ManagedContainer) -> None:
        record, workload = container.record, container.workload
        timeout = longest_run.begin_attempt(record, self.queue.accounts.quota(workload).longest_run)
        if record.previous:
            await container.save(self.store)  # Before the exit record of the last try goes.
            container.folder.reuse()
        else:
            container.folder.create()
        open_files.check_room(open_files.FOR_A_LAUNCH)
        await self.launcher.ready()  # A plan may depend on where the launcher is.
        # It holds its GPUs by now, and a member's paths may lead to a file system of its own.
        with anyio.move_on_after(_BUILD_SECONDS if record.member else None) as preparing:
            workload._plan = await self._prepare(container)
        if preparing.cancelled_caught:
            raise _not_built()
        if record.input_given:
            workload._plan = replace(workload._plan, has_input=False)
        if workload._plan.terminal and container.window:
            workload._plan = replace(workload._plan, terminal=container.window)
        supervisor = container.supervisor = await self.launcher.fork(
            workload._plan, container.changed.fire
        )
        with container.folder.files_for_supervisor() as files:
            send_create_request(
                supervisor,
                workload._plan,
                files | self.callers.files_for_supervisor(container),
                id=record.id,
                folder=str(container.folder.path),
                volatile=record.lifetime != "kept" and record.spec.restart == "no",
                timeout=timeout,
                log_limit=record.spec.log_limit,
                heartbeat=usage.HEARTBEAT_SECONDS if workload.gpus else None,
                **container.backpressure.for_order(),
            )
        with anyio.move_on_after(_BUILD_SECONDS):
            await container.changed.until(lambda: supervisor.init or supervisor.ended)
        if supervisor.ended:
            raise await self._explain_failed_build(container)
        if not supervisor.init:
            raise _not_built()

    async def _prepare(self, container: ManagedContainer) -> LaunchPlan:
        try:
            return merge(await self.hooks.phase("prepare", container.workload))
        except Error as error:
            if not isinstance(error, HostError):
                await self._check_again(container)
            raise

    async def _explain_failed_build(self, container: ManagedContainer) -> Error:
        exit = None
        with suppress(Error):
            exit = container.folder.read_exit()
        if exit and exit["failure"]:
            return deferrals.error_of(exit, container.record.spec)
        if exit and exit["stop_reason"]:
            container.verdict = container.verdict or Verdict(reason=Reason.STOPPED, message="")
        verdicts = await self._explain(container, Exit(code=None, signal=None, snapshots={}))
        causes = [f": {verdict.message}" for verdict in verdicts if verdict.reason]
        is_own = causes and container.record.spec.resources.memory
        text = f"it was killed while it was being built{''.join(causes[:1])}"
        return Error(text) if is_own else HostError(text)

    async def _isolate(self, container: ManagedContainer) -> None:
        supervisor = container.supervisor
        assert supervisor
        assert supervisor.init
        container.workload.pid = supervisor.init.pid
        try:
            await self.hooks.phase("isolate", container.workload, supervisor.init.pid)
        except Error:
            if is_alive(supervisor.init):
                raise
        if supervisor.ended or not is_alive(supervisor.init):
            with anyio.move_on_after(_EXIT_SECONDS):
                await container.changed.until(lambda: supervisor.ended)
            raise await self._explain_failed_build(container)
        container.record.mark = StartMark(
            supervisor=supervisor.identity,
            init=supervisor.init,
            started=clock.now(container.record),
        )
        self.ledger.begin(container.record, usage.weight(container), container.record.mark.started)
        await container.save(self.store)

    async def _break_off(self, container: ManagedContainer, verdict: Verdict | None) -> None:
        """Abort a launch. Without a verdict, it is tried again."""
        container.record.mark = None
        clock.now(container.record)
        _conclude(container, outcomes.never_ran(verdict) if verdict else None)
        self.ledger.charge(container.record, clock.now(container.record))
        if supervisor := container.supervisor:
            supervisor.call_off()
            with anyio.move_on_after(_EXIT_SECONDS):
                await container.changed.until(lambda: supervisor.ended)
            supervisor.kill()
        await self.queue.done_with(container.workload)
        await self._save_if_possible(container)

    async def _supervise(self, container: ManagedContainer, mark: StartMark) -> None:
        """Leave it with an outcome, unless it restarts or its command provably never ran."""
        was_seen_alive = bool(container.supervisor or container.workload.pid)
        if container.supervisor:
            await self._watch(container, container.supervisor)
        container.workload.pid = None
        exit = damage = None
        try:
            exit = container.folder.read_exit()
        except Error as error:
            container.warn(damage := str(error))
        if exit:
            exit["finished"] = clock.finished(container.record, exit)
        # A command that could not be started for want of memory or processes has not run.
        failure = (
            deferrals.error_of(exit, container.record.spec) if exit and exit["failure"] else None
        )
        verdicts: list[Verdict] = []
        outcome: Outcome | None = None
        if exit is None:
            await _kill_and_wait(mark.init)
            outcome = outcomes.lost(mark.supervisor, damage)
            container.warnings = [text for text in container.warnings if text != damage]
        elif isinstance(failure, HostError):
            _defer(container, failure)
        elif exit["released"]:
            # A stop that came too late changes nothing, unless we had to carry it out ourselves.
            if container.verdict and (
                exit["signal"] or container.verdict.reason is not Reason.STOPPED
            ):
                verdicts.append(container.verdict)
            ending = Exit(code=exit["code"], signal=exit["signal"], snapshots=exit["snapshots"])
            verdicts += await self._explain(container, ending)
            outcome = outcomes.recorded(exit, verdicts, container.record.spec.timeout)
            for text in container.folder.check_sizes(exit["log_size"], has_ended=True):
                container.warn(text)
        ended = exit["finished"] if exit else usage.last_alive(container, was_seen_alive)
        if outcome and outcome.ran:
            container.record.usage = await usage.totals(self.hooks, container, exit, ended)
            if container.state is State.ISOLATING and exit:  # It ran while there was no engine.
                container.advance(Event.STARTED)
        _conclude(container, outcome)
        keeps = not container.record.outcome and _keeps_reservation(container)
        self.ledger.charge(container.record, ended, goes_on=keeps)
        if (
            verdicts or container.record.restart_at
        ):  # The clean-up removes what they were read from.
            await self._save_if_possible(container)

    async def _watch(self, container: ManagedContainer, supervisor: Supervisor) -> None:
        await container.changed.until(lambda: supervisor.started or supervisor.ended)
        if supervisor.started and container.state is State.ISOLATING:
            container.advance(Event.STARTED)
        if supervisor.started and container.deferral:
            self.deferrals.passed(container.deferral)
            container.deferral = None
        if supervisor.ended:
            return
        stop_watching = self.hooks.watch(container.workload, container.end)
        try:
            with anyio.move_on_after(longest_run.until_overdue(container.record)):
                await container.changed.until(lambda: supervisor.ended)
            if not supervisor.ended:
                container.end(longest_run.give_up(container.record))
                await container.changed.until(lambda: supervisor.ended)
        finally:
            stop_watching()

    async def _explain(self, container: ManagedContainer, exit: Exit) -> list[Verdict]:
        isolators = self.hooks.serving("explain", container.workload)
        among = [each for each in isolators if exit.code != 0 or each.explains_success]
        answers = await self.hooks.survey("explain", container.workload, exit, among=among)
        return [answer for answer in answers.values() if isinstance(answer, Verdict)]

    async def _start_over(self, container: ManagedContainer) -> None:
        """Undo a try that another follows, or one cut short before its command could start."""
        record = container.record
        keeps = container.is_reserved = _keeps_reservation(container)
        unclean = await self.hooks.undo(container.workload, release=not keeps)
        if (
            deferral := container.deferral
            if container.deferral and container.deferral.is_pending
            else None
        ):
            deferral.unclean = unclean  # Tried again in the queue, where a stop can end it.
        else:
            await self._undo(container, unclean, not keeps)
        container.supervisor = container.workload.pid = None
        if not keeps:
            now = clock.now(record)
            if (
                usage_interval := record.usage_interval
            ):  # An earlier engine died during the back-off.
                self.ledger.charge(record, min(now, usage_interval.since + record.back_off))
            container.workload.gpus.clear()
            self.queue.wake()
        if record.previous or deferral:
            record.mark = None
            container.advance(
                Event.DEFERRED if deferral else Event.RESTARTED if keeps else Event.RETRIED
            )
            return
        try:
            record.mark, was_marked = None, record.mark is not None
            await self._clear_files(container, save_first=was_marked)
            await self._check_again(container)
        except Error as error:
            _defer(container, error)
            container.advance(Event.DEFERRED)
        else:
            container.advance(Event.RETRIED)

    async def _clear_files(self, container: ManagedContainer, *, save_first: bool = True) -> None:
        """Remove what a launch has left, unless an earlier attempt ran. The sandbox stays."""
        if container.record.previous or not container.folder.path.exists():
            return
        if save_first:  # Until the start mark has gone, the exit record proves that it never ran.
            await container.save(self.store)
        for name in ("upper", "work"):
            await ContainerDirectory(container.folder.path / name).remove()
        container.folder.reuse()

    async def _destroy(self, container: ManagedContainer) -> None:
        record = container.record
        container.workload.pid = None
        self.queue.accounts.leave(container.workload)
        failure = await self.hooks.undo(container.workload)
        self.queue.wake()
        record.cleaned, record.terminated = failure is None, True
        if failure:
            container.warn(_still_trying(failure))
        await self._save_if_possible(container)
        if not container.has_ended:
            container.advance(Event.CLEANED)
        if failure:
            await self._undo(container, failure)
            record.cleaned = True
            await self._save_if_possible(container)
            container.changed.fire()

    async def _undo(
        self, container: ManagedContainer, failure: Error | None, release: bool = True
    ) -> None:
        """Go on until the clean-up that gave `failure` has succeeded."""
        delay = _FIRST_RETRY_SECONDS
        while failure:
            container.warn(warning := _still_trying(failure))
            try:
                await anyio.sleep(delay)
                failure = await self.hooks.undo(container.workload, release=release)
            finally:
                container.warnings.remove(warning)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            self.queue.wake()

    async def _save_if_possible(self, container: ManagedContainer) -> None:
        # On a full disk the end must still be told, or nothing could be removed to make room.
        # The exit record says the same, and the store tries again.
        with suppress(StoreError):
            await container.save(self.store)


def _as_error(container: ManagedContainer, error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return error_for(error, f"the launch failed: {error}")
    log.exception("the launch of %s failed", container.record.name)
    return Error(f"the launch failed: {error}")


def _defer(container: ManagedContainer, cause: Error) -> None:
    back_off = container.deferral.back_off if container.deferral else 0
    container.deferral = Deferral(str(cause), back_off)


def _keeps_reservation(container: ManagedContainer) -> bool:
    is_deferred = container.deferral is not None and container.deferral.is_pending
    return (
        container.is_reserved and not is_deferred and restarts.keeps_reservation(container.record)
    )


def _queue_time_left(record: Record) -> float | None:
    now, limit = clock.now(record), record.spec.queue_timeout
    if limit is None or record.waiting_since is None:
        return None
    return record.waiting_since + limit - now


def _out_of_time(record: Record, cause: str | None) -> Error:
    record.is_last_attempt = True
    return Error(
        f"its queue_timeout of {record.spec.queue_timeout:g} s has passed: {cause}\n"
        "Try again later, or give it a longer queue_timeout."
    )


def _conclude(container: ManagedContainer, outcome: Outcome | None) -> None:
    if outcome:
        container.deferral = container.first_wait = container.record.waiting_since = None
        longest_run.end_attempt(container.record, outcome)
    restarts.conclude(container.record, outcome)
    if outcome and not container.record.outcome:
        container.verdict = None  # It was about the try that has ended.
    container.advance(Event.ENDED)


async def _kill_and_wait(init: Identity) -> None:
    """Pid 1 ends last. With no cgroup, nothing else shows that its GPUs are free."""
    if (pidfd := open_process(init)) is not None:
        try:
            send_signal(pidfd, signal.SIGKILL)
            await anyio.wait_readable(pidfd)
        finally:
            os.close(pidfd)


def _not_built() -> Error:
    return HostError(
        f"the container was not built in {_BUILD_SECONDS} s\n"
        "Check whether a file system that it mounts has stopped answering."
    )


def _still_trying(failure: Error) -> str:
    return f"its clean-up failed and is being tried again: {' '.join(str(failure).split())}"
