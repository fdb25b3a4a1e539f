"""Starting a container that is created or has ended, restarting one, and renaming one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from asynccontainer.auth.principal import Member, Principal
from asynccontainer.engine.attempt import Attempt
from asynccontainer.engine.container import RESTARTED, ManagedContainer
from asynccontainer.engine.dependencies import Dependencies
from asynccontainer.engine.store import clock
from asynccontainer.engine.store.record import Dependency, Record
from asynccontainer.engine.store.store import StoreError
from asynccontainer.engine.submission import Submissions
from asynccontainer.engine.transitions import Phase, Trigger
from asynccontainer.errors import Error, NotFoundError

# What a start keeps of a record. Every other field is as in a new one.
_LASTING = (
    *("id", "sequence", "name", "spec", "owner", "member", "created", "clock", "lifetime"),
    *("caller", "in_batch_job", "step_keeper", "image", "environment", "array", "address"),
    *("ports", "states", "gpu_size", "usage", "readers"),
)


@dataclass
class Starter:
    """What sends an engine's existing containers through the queue again."""

    submissions: Submissions
    dependencies: Dependencies
    # Gives a container that had ended its task again.
    drive: Callable[[ManagedContainer], None]

    async def start(
        self,
        container: ManagedContainer,
        caller: Principal,
        id: str,
        environment: Mapping[str, str],
    ) -> None:
        """Queue it durably, as a new request. One that is live, or has had this `id`, is left."""
        async with container.lock:
            await container.until(lambda: _has_settled(container))
            if not container.is_live and container.record.start_id != id:
                await self._start(container, caller, id)
            container.offer(environment)

    async def restart(
        self,
        container: ManagedContainer,
        caller: Principal,
        id: str,
        grace: float,
        environment: Mapping[str, str],
    ) -> None:
        """Stop its command if that runs, and wait until another attempt is on its way."""
        record = container.record
        async with container.lock:
            if container.has_process and not record.is_last_attempt and record.start_id != id:
                container.backend.check_can_start_again(container.workload)
                record.start_id, record.is_restarting = id, True
                self.submissions.admission.send_to_back(container)
                with suppress(StoreError):  # The store tries again.
                    await container.save()
            if record.is_restarting and container.has_process:
                container.end(RESTARTED, grace)
            elif container.has_process and record.start_id != id:
                container.end(RESTARTED, grace)  # Its last attempt: it ends, and is started below.
            attempt = container.attempt
        await container.until(
            lambda: container.attempt is not attempt or not attempt.verdict or container.has_ended
        )
        await self.start(container, caller, id, environment)

    async def rename(self, container: ManagedContainer, name: str) -> None:
        """Give it another name, durably."""
        record, index = container.record, self.submissions.index
        async with container.lock:
            if container.removal:
                raise Error(f"{record.name} is being removed")
            if index.namesake(name, record.principal) is not container:
                index.check_name(name, record.principal)
            index.rename(container, name)
            record.renamed = next(self.submissions.admission.sequences)
            record.spec = structs.replace(record.spec, name=name)
            container.workload.spec = structs.replace(container.workload.spec, name=name)
            container.changed.fire()
            await container.save()

    async def _start(self, container: ManagedContainer, caller: Principal, id: str) -> None:
        record, admission = container.record, self.submissions.admission
        self._check_may_start(container)
        before = structs.replace(record)
        accounts, is_created = admission.scheduler.accounts, container.phase is Phase.CREATED
        try:
            if isinstance(caller, Member):  # Its groups may have changed since the submission.
                record.member = container.workload.principal = caller
            accounts.check_new(record.principal, 1)
            accounts.of(record.principal).live.add(record.id)
            record.states, record.in_batch_job, record.step_keeper = {}, False, None
            await self.submissions.check(container)
            self._check_may_start(container)
            fresh = self._afresh(record, id, is_created)
            # From here its name is taken, so that no new container gets it during the commit.
            record.renamed, container.is_starting = fresh.renamed, True
            await self.submissions.store.save(fresh)
        except BaseException:
            accounts.of(record.principal).live.discard(record.id)
            container.backend.hooks.forget(container.workload)
            _assign(record, before)
            container.workload.principal = record.principal
            container.save_soon()
            raise
        finally:
            container.is_starting = False
        if is_created:
            fresh.after, fresh.cancellation = record.after, record.cancellation
        else:
            container.attempt = Attempt()
        _assign(record, fresh)
        container.warnings.clear()
        container.advance(Trigger.RESUBMIT)
        if not is_created:
            self.dependencies.on_start(container)
            self.dependencies.link([container])
            self.drive(container)

    def _check_may_start(self, container: ManagedContainer) -> None:
        record, index = container.record, self.submissions.index
        if container.removal:
            raise Error(f"{record.name} is being removed")
        if record.damage:
            raise Error(f"{record.name} cannot be started: {record.damage}")
        if container.phase not in (Phase.CREATED, Phase.TERMINATED):
            raise Error(f"{record.name} has not been cleaned up yet; start it again in a moment")
        if container.has_ended:
            container.backend.check_can_start_again(container.workload)
            index.check_name(record.name, record.principal)

    def _afresh(self, record: Record, id: str, is_created: bool) -> Record:
        sequence = next(self.submissions.admission.sequences)
        now = clock.now(record)
        fresh = Record(**{name: getattr(record, name) for name in _LASTING})
        fresh.has_old_files, fresh.start_id = True, id
        fresh.renamed = fresh.requeued = sequence
        fresh.requeued_at = now
        fresh.after = record.after if is_created else self._pending_dependencies(record)
        return fresh

    def _pending_dependencies(self, record: Record) -> list[Dependency]:
        """A container that is started again waits only for those that have yet to end."""
        index, found = self.submissions.index, []
        for after in record.spec.after:
            with suppress(NotFoundError):
                array = index.find_array(after.container, record.principal)
                members = (
                    [*array.members.values()]
                    if array
                    else [index.find(after.container, record.principal)]
                )
                if any(each.is_stored and not each.has_ended for each in members):
                    target = array.id if array else members[0].id
                    found.append(
                        Dependency(target=target, name=after.container, condition=after.condition)
                    )
        return found


def _has_settled(container: ManagedContainer) -> bool:
    """Whether it is neither on its way to being created nor on its way to its end."""
    record = container.record
    return not container.is_live or not (record.is_created or record.outcome)


def _assign(record: Record, source: Record) -> None:
    """In place, since the isolators and the ledger hold the record."""
    for name in Record.__struct_fields__:
        setattr(record, name, getattr(source, name))
