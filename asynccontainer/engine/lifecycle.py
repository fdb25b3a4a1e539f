"""The one task that takes a container through its states."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

import anyio

from asynccontainer.engine import deferrals, longest_run, open_files, outcomes, restarts, tenancies
from asynccontainer.engine.admission.queue import Queue
from asynccontainer.engine.callers import Callers
from asynccontainer.engine.deferrals import Deferral, Deferrals
from asynccontainer.engine.hooks import Hooks
from asynccontainer.engine.job import STOPPED, Job
from asynccontainer.engine.launcher import Launcher, send_order
from asynccontainer.engine.plans import merge
from asynccontainer.engine.provisioning import Provisioner
from asynccontainer.engine.reports import usage
from asynccontainer.engine.storage import clock
from asynccontainer.engine.storage.folder import Folder
from asynccontainer.engine.storage.ledger import Ledger
from asynccontainer.engine.storage.record import Attempt, Outcome, Record
from asynccontainer.engine.storage.store import Store, StoreError
from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.engine.tasks import log
from asynccontainer.engine.transitions import Event
from asynccontainer.errors import Error, HostError, SpecError, error_for
from asynccontainer.isolators import Exit, Verdict
from asynccontainer.linux.process import Identity, is_alive, open_process, send_signal
from asynccontainer.runtime.plan import LaunchPlan
from asynccontainer.status import Reason, State

_BUILD_SECONDS = 120
_EXIT_SECONDS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 60


@dataclass
class Lifecycle:
    store: Store
    hooks: Hooks
    queue: Queue
    launcher: Launcher
    callers: Callers
    provisioner: Provisioner
    ledger: Ledger
    deferrals: Deferrals = field(default_factory=Deferrals)

    async def check(self, job: Job) -> None:
        for isolator in self.hooks.serving("_refuse", job.workload):
            isolator._refuse(job.record.spec)
        enabled = [isolator.name for isolator in self.hooks.isolators]
        for name in job.record.spec.isolators:
            if name not in enabled:
                raise SpecError(
                    f"the spec has options for the isolator {name!r}, which is not turned on\n"
                    "Name it in --isolation, or take its options out."
                )
        await self.hooks.phase("check", job.workload)
        if job.record.spec.resources.gpus:
            sizes = await self.hooks.phase("_size", job.workload)
            job.record.gpu_size = str(sum(sizes.values()))

    async def _check_again(self, job: Job) -> None:
        """The request has not changed since it was accepted, so a refusal is the host's fault."""
        try:
            await self.check(job)
        except Error as error:
            raise HostError(str(error)) from None

    async def drive(self, job: Job) -> None:
        """From wherever it is, be that after a crash, until it is terminated and cleaned."""
        record = job.record
        try:
            while not record.outcome:
                if job.state in (State.PROVISIONING, State.QUEUED):
                    await self._launch(job)
                if record.attempt:
                    await self._supervise(job, record.attempt)
                if not record.outcome:
                    await self._start_over(job)
            await self._destroy(job)
        finally:
            if job.supervisor:
                job.supervisor.close()

    async def _launch(self, job: Job) -> None:
        """Leave it with a start mark, an outcome, or another try to come."""
        if job.record.is_last_try:
            job.verdict = job.verdict or STOPPED
        try:
            with anyio.CancelScope() as job.launching:
                if not job.verdict:
                    if job.deferral and job.is_deferred:
                        await self._wait_for_host(job, job.deferral)
                    if not job.is_reserved:
                        await self._provision(job)
                        await self._wait_in_queue(job)
                    await self._back_off(job)
                    await self._trade_in(job)
                    job.advance(Event.ADMITTED)
                    await self._build(job)
                    job.advance(Event.BUILT)
                    await self._isolate(job)
        except Exception as error:
            if isinstance(failure := _as_error(job, error), HostError):
                _defer(job, failure)
            else:
                job.verdict = job.verdict or Verdict(
                    reason=Reason.LAUNCH_FAILED, message=str(failure)
                )
        finally:
            job.launching = None
        is_deferred = job.deferral is not None and job.deferral.is_pending
        if job.verdict or not is_deferred:
            job.environment = None
        if job.verdict or is_deferred:
            await self._break_off(job, job.verdict)
        elif job.supervisor:
            job.supervisor.tell("start")
            self.launcher.stock_up_soon()

    async def _wait_for_host(self, job: Job, deferral: Deferral) -> None:
        """Back off until the checks pass again, or the `queue_timeout` does."""
        record = job.record
        if record.waiting_since is None:
            record.waiting_since = job.first_wait or clock.now(record)
            self.store.save_soon(record)
        with anyio.move_on_after(_queue_time_left(record)):
            await self._undo(job, deferral.unclean)
            while deferral.is_pending:
                await self.deferrals.back_off(deferral)
                try:
                    await self._clear_files(job)
                    await self._check_again(job)
                except Error as error:
                    deferral.cause = str(error)
                    job.changed.fire()
                else:
                    deferral.is_pending = False
        if deferral.is_pending:
            raise _out_of_time(record, deferral.message.splitlines()[0])
        job.advance(Event.RETRIED)

    async def _provision(self, job: Job) -> None:
        if previous := job.record.previous:
            if previous.reason is Reason.LAUNCH_FAILED:  # It may fail again before it is admitted.
                await self._back_off(job)
            await self._check_again(job)
        await self.provisioner.provide(job)
        await self.hooks.phase("provision", job.workload)
        job.advance(Event.PROVISIONED)

    async def _back_off(self, job: Job) -> None:
        record = job.record
        if record.restart_at is not None:
            job.changed.fire()
            await anyio.sleep(restarts.seconds_left(record))
            record.restarts, record.restart_at = record.restarts + 1, None

    async def _trade_in(self, job: Job) -> None:
        """What a restart has kept may have left the pool since, as a faulty GPU does."""
        hooks, workload = self.hooks, job.workload
        if job.record.previous and any((await hooks.phase("_is_withdrawn", workload)).values()):
            job.is_reserved = False
            self.ledger.charge(job.record, clock.now(job.record))
            await self._undo(job, await hooks.undo(workload))
            workload.gpus.clear()
            self.queue.wake()
            await self._check_again(job)
            await hooks.phase("provision", workload)
            await self._wait_in_queue(job)

    async def _wait_in_queue(self, job: Job) -> None:
        record = job.record
        if (left := _queue_time_left(record)) is not None and left <= 0:
            raise _out_of_time(record, "it waited for resources for too long")
        size = Fraction(record.gpu_size)
        ticket = self.queue.enter(job.workload, record.sequence, job.changed.fire, size)
        job.ticket = ticket
        try:
            await job.changed.until(lambda: ticket.has_left or ticket.must_wait)
            if not ticket.has_left and record.waiting_since is None:
                record.waiting_since = clock.now(record)
                self.store.save_soon(record)
            with anyio.move_on_after(_queue_time_left(record)):
                await job.changed.until(lambda: ticket.has_left)
        finally:
            job.ticket = None
            self.queue.leave(ticket)
        job.first_wait, record.waiting_since = record.waiting_since, None
        if ticket.failure:
            raise ticket.failure
        job.is_reserved = ticket.admitted
        if not ticket.admitted:
            raise _out_of_time(record, ticket.line.message)

    async def _build(self, job: Job) -> None:
        record, workload = job.record, job.workload
        timeout = longest_run.begin_try(record, self.queue.accounts.quota(workload).longest_run)
        if record.previous:
            await job.save(self.store)  # Before the exit record of the last try goes.
            job.folder.reuse()
        else:
            job.folder.create()
        open_files.check_room(open_files.FOR_A_LAUNCH)
        await self.launcher.ready()  # A plan may depend on where the launcher is.
        # It holds its GPUs by now, and a member's paths may lead to a file system of its own.
        with anyio.move_on_after(_BUILD_SECONDS if record.member else None) as preparing:
            workload._plan = await self._prepare(job)
        if preparing.cancelled_caught:
            raise _not_built()
        if record.input_given:
            workload._plan = replace(workload._plan, has_input=False)
        if workload._plan.terminal and job.window:
            workload._plan = replace(workload._plan, terminal=job.window)
        supervisor = job.supervisor = await self.launcher.fork(workload._plan, job.changed.fire)
        with job.folder.files_for_supervisor() as files:
            send_order(
                supervisor,
                workload._plan,
                files | self.callers.files_for_supervisor(job),
                id=record.id,
                folder=str(job.folder.path),
                volatile=record.lifetime != "kept" and record.spec.restart == "no",
                timeout=timeout,
                log_limit=record.spec.log_limit,
                heartbeat=tenancies.HEARTBEAT_SECONDS if workload.gpus else None,
                **job.holds.for_order(),
            )
        with anyio.move_on_after(_BUILD_SECONDS):
            await job.changed.until(lambda: supervisor.init or supervisor.ended)
        if supervisor.ended:
            raise await self._explain_failed_build(job)
        if not supervisor.init:
            raise _not_built()

    async def _prepare(self, job: Job) -> LaunchPlan:
        try:
            return merge(await self.hooks.phase("prepare", job.workload))
        except Error as error:
            if not isinstance(error, HostError):
                await self._check_again(job)
            raise

    async def _explain_failed_build(self, job: Job) -> Error:
        exit = None
        with suppress(Error):
            exit = job.folder.read_exit()
        if exit and exit["failure"]:
            return deferrals.error_of(exit, job.record.spec)
        if exit and exit["stop_reason"]:
            job.verdict = job.verdict or Verdict(reason=Reason.STOPPED, message="")
        verdicts = await self._explain(job, Exit(code=None, signal=None, snapshots={}))
        causes = [f": {verdict.message}" for verdict in verdicts if verdict.reason]
        is_own = causes and job.record.spec.resources.memory
        text = f"it was killed while it was being built{''.join(causes[:1])}"
        return Error(text) if is_own else HostError(text)

    async def _isolate(self, job: Job) -> None:
        supervisor = job.supervisor
        assert supervisor
        assert supervisor.init
        job.workload.pid = supervisor.init.pid
        try:
            await self.hooks.phase("isolate", job.workload, supervisor.init.pid)
        except Error:
            if is_alive(supervisor.init):
                raise
        if supervisor.ended or not is_alive(supervisor.init):
            with anyio.move_on_after(_EXIT_SECONDS):
                await job.changed.until(lambda: supervisor.ended)
            raise await self._explain_failed_build(job)
        job.record.attempt = Attempt(
            supervisor=supervisor.identity, init=supervisor.init, started=clock.now(job.record)
        )
        self.ledger.begin(job.record, tenancies.weight(job), job.record.attempt.started)
        await job.save(self.store)

    async def _break_off(self, job: Job, verdict: Verdict | None) -> None:
        """Abort a launch. Without a verdict, it is tried again."""
        job.record.attempt = None
        clock.now(job.record)
        _conclude(job, outcomes.never_ran(verdict) if verdict else None)
        self.ledger.charge(job.record, clock.now(job.record))
        if supervisor := job.supervisor:
            supervisor.call_off()
            with anyio.move_on_after(_EXIT_SECONDS):
                await job.changed.until(lambda: supervisor.ended)
            supervisor.kill()
        await self.queue.done_with(job.workload)
        await self._save_if_possible(job)

    async def _supervise(self, job: Job, attempt: Attempt) -> None:
        """Leave it with an outcome, unless it restarts or its command provably never ran."""
        was_seen_alive = bool(job.supervisor or job.workload.pid)
        if job.supervisor:
            await self._watch(job, job.supervisor)
        job.workload.pid = None
        exit = damage = None
        try:
            exit = job.folder.read_exit()
        except Error as error:
            job.warn(damage := str(error))
        if exit:
            exit["finished"] = clock.finished(job.record, exit)
        # A command that could not be started for want of memory or processes has not run.
        failure = deferrals.error_of(exit, job.record.spec) if exit and exit["failure"] else None
        verdicts: list[Verdict] = []
        outcome: Outcome | None = None
        if exit is None:
            await _kill_and_wait(attempt.init)
            outcome = outcomes.lost(attempt.supervisor, damage)
            job.warnings = [text for text in job.warnings if text != damage]
        elif isinstance(failure, HostError):
            _defer(job, failure)
        elif exit["released"]:
            # A stop that came too late changes nothing, unless we had to carry it out ourselves.
            if job.verdict and (exit["signal"] or job.verdict.reason is not Reason.STOPPED):
                verdicts.append(job.verdict)
            ending = Exit(code=exit["code"], signal=exit["signal"], snapshots=exit["snapshots"])
            verdicts += await self._explain(job, ending)
            outcome = outcomes.recorded(exit, verdicts, job.record.spec.timeout)
            for text in job.folder.check_sizes(exit["log_size"], has_ended=True):
                job.warn(text)
        ended = exit["finished"] if exit else tenancies.last_alive(job, was_seen_alive)
        if outcome and outcome.ran:
            job.record.usage = await usage.totals(self.hooks, job, exit, ended)
            if job.state is State.ISOLATING and exit:  # It ran while there was no engine.
                job.advance(Event.STARTED)
        _conclude(job, outcome)
        keeps = not job.record.outcome and _keeps_reservation(job)
        self.ledger.charge(job.record, ended, goes_on=keeps)
        if verdicts or job.record.restart_at:  # The clean-up removes what they were read from.
            await self._save_if_possible(job)

    async def _watch(self, job: Job, supervisor: Supervisor) -> None:
        await job.changed.until(lambda: supervisor.started or supervisor.ended)
        if supervisor.started and job.state is State.ISOLATING:
            job.advance(Event.STARTED)
        if supervisor.started and job.deferral:
            self.deferrals.passed(job.deferral)
            job.deferral = None
        if supervisor.ended:
            return
        stop_watching = self.hooks.watch(job.workload, job.end)
        try:
            with anyio.move_on_after(longest_run.until_overdue(job.record)):
                await job.changed.until(lambda: supervisor.ended)
            if not supervisor.ended:
                job.end(longest_run.give_up(job.record))
                await job.changed.until(lambda: supervisor.ended)
        finally:
            stop_watching()

    async def _explain(self, job: Job, exit: Exit) -> list[Verdict]:
        isolators = self.hooks.serving("explain", job.workload)
        among = [each for each in isolators if exit.code != 0 or each.explains_success]
        answers = await self.hooks.survey("explain", job.workload, exit, among=among)
        return [answer for answer in answers.values() if isinstance(answer, Verdict)]

    async def _start_over(self, job: Job) -> None:
        """Undo a try that another follows, or one cut short before its command could start."""
        record = job.record
        keeps = job.is_reserved = _keeps_reservation(job)
        unclean = await self.hooks.undo(job.workload, release=not keeps)
        if deferral := job.deferral if job.deferral and job.deferral.is_pending else None:
            deferral.unclean = unclean  # Tried again in the queue, where a stop can end it.
        else:
            await self._undo(job, unclean, not keeps)
        job.supervisor = job.workload.pid = None
        if not keeps:
            now = clock.now(record)
            if tenancy := record.tenancy:  # An earlier engine died during the back-off.
                self.ledger.charge(record, min(now, tenancy.since + record.back_off))
            job.workload.gpus.clear()
            self.queue.wake()
        if record.previous or deferral:
            record.attempt = None
            job.advance(Event.DEFERRED if deferral else Event.RESTARTED if keeps else Event.RETRIED)
            return
        try:
            record.attempt, was_marked = None, record.attempt is not None
            await self._clear_files(job, save_first=was_marked)
            await self._check_again(job)
        except Error as error:
            _defer(job, error)
            job.advance(Event.DEFERRED)
        else:
            job.advance(Event.RETRIED)

    async def _clear_files(self, job: Job, *, save_first: bool = True) -> None:
        """Remove what a launch has left, unless an earlier attempt ran. The sandbox stays."""
        if job.record.previous or not job.folder.path.exists():
            return
        if save_first:  # Until the start mark has gone, the exit record proves that it never ran.
            await job.save(self.store)
        for name in ("upper", "work"):
            await Folder(job.folder.path / name).remove()
        job.folder.reuse()

    async def _destroy(self, job: Job) -> None:
        record = job.record
        job.workload.pid = None
        self.queue.accounts.leave(job.workload)
        failure = await self.hooks.undo(job.workload)
        self.queue.wake()
        record.cleaned, record.terminated = failure is None, True
        if failure:
            job.warn(_still_trying(failure))
        await self._save_if_possible(job)
        if not job.has_ended:
            job.advance(Event.CLEANED)
        if failure:
            await self._undo(job, failure)
            record.cleaned = True
            await self._save_if_possible(job)
            job.changed.fire()

    async def _undo(self, job: Job, failure: Error | None, release: bool = True) -> None:
        """Go on until the clean-up that gave `failure` has succeeded."""
        delay = _FIRST_RETRY_SECONDS
        while failure:
            job.warn(warning := _still_trying(failure))
            try:
                await anyio.sleep(delay)
                failure = await self.hooks.undo(job.workload, release=release)
            finally:
                job.warnings.remove(warning)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            self.queue.wake()

    async def _save_if_possible(self, job: Job) -> None:
        # On a full disk the end must still be told, or nothing could be removed to make room.
        # The exit record says the same, and the store tries again.
        with suppress(StoreError):
            await job.save(self.store)


def _as_error(job: Job, error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return error_for(error, f"the launch failed: {error}")
    log.exception("the launch of %s failed", job.record.name)
    return Error(f"the launch failed: {error}")


def _defer(job: Job, cause: Error) -> None:
    back_off = job.deferral.back_off if job.deferral else 0
    job.deferral = Deferral(str(cause), back_off)


def _keeps_reservation(job: Job) -> bool:
    is_deferred = job.deferral is not None and job.deferral.is_pending
    return job.is_reserved and not is_deferred and restarts.keeps_reservation(job.record)


def _queue_time_left(record: Record) -> float | None:
    now, limit = clock.now(record), record.spec.queue_timeout
    if limit is None or record.waiting_since is None:
        return None
    return record.waiting_since + limit - now


def _out_of_time(record: Record, cause: str | None) -> Error:
    record.is_last_try = True
    return Error(
        f"its queue_timeout of {record.spec.queue_timeout:g} s has passed: {cause}\n"
        "Try again later, or give it a longer queue_timeout."
    )


def _conclude(job: Job, outcome: Outcome | None) -> None:
    if outcome:
        job.deferral = job.first_wait = job.record.waiting_since = None
        longest_run.end_try(job.record, outcome)
    restarts.conclude(job.record, outcome)
    if outcome and not job.record.outcome:
        job.verdict = None  # It was about the try that has ended.
    job.advance(Event.ENDED)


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
