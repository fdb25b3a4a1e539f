"""Taking up the containers that an earlier engine left."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

import anyio

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store.directory import ContainerDirectory
from asynccontainer.engine.store.record import Record, StartMark
from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.engine.transitions import Phase
from asynccontainer.errors import Error, HostError
from asynccontainer.isolators import Workload
from asynccontainer.linux.descriptors import make_room, near_open_files_limit
from asynccontainer.linux.process import is_alive, open_process
from asynccontainer.runtime import protocol
from asynccontainer.status import State
from asynccontainer.tasks import log

# Fewer than a launch asks for, so that whatever one engine could launch, the next can adopt.
SPARE_DESCRIPTORS = 16
_SETTLE_SECONDS = 10
# Provisioning may be a download of minutes, which must not keep the queue shut.
_PROVISION_SECONDS = 0.5


def phase_of(record: Record) -> Phase:
    """The phase in which a new engine takes a container up."""
    if record.terminated and record.cleaned:
        return Phase.TERMINATED
    if record.terminated:
        return Phase.HIDDEN if record.removed else Phase.UNCLEAN
    if record.is_created and record.cleaned and not record.outcome:
        return Phase.CREATED
    # A marked attempt's supervisor says whether it was started. Anything else is cleaned up.
    return Phase.STARTING if record.mark and not record.outcome else Phase.DESTROYING


def stopped(containers: Sequence[ManagedContainer]) -> list[Workload]:
    """The containers that are cleaned up, in the order in which they ended."""
    cleaned = [each for each in containers if each.record.cleaned]
    cleaned.sort(key=lambda each: each.record.outcome.finished if each.record.outcome else inf)
    return [each.workload for each in cleaned]


def adopt(container: ManagedContainer) -> None:
    """Reconnect to its supervisor, if that is alive."""
    mark, outcome = container.record.mark, container.record.outcome
    if outcome:
        for text in container.directory.check_sizes(outcome.log_size, has_ended=True):
            container.warn(text)
    if mark is None or outcome:
        return
    if not make_room(SPARE_DESCRIPTORS):
        raise HostError(near_open_files_limit())
    if is_alive(mark.init):
        container.workload.pid = mark.init.pid
    pidfd = open_process(mark.supervisor)
    if pidfd is None:
        return
    try:
        connection = container.directory.connect()
    except Error as error:
        connection = None
        if container.workload.pid:
            container.warn(str(error))
    supervisor = container.attempt.supervisor = Supervisor(
        mark.supervisor, pidfd, connection, container.changed.fire
    )
    supervisor.init = mark.init
    if container.workload.pid:
        supervisor.started = connection is None or _runs_under_suspended_supervisor(mark)


def _runs_under_suspended_supervisor(mark: StartMark) -> bool:
    """Such a supervisor cannot say that it has started, and waiting would hold everybody up."""
    import psutil  # Slow to load, and seldom needed.

    try:
        is_suspended = psutil.Process(mark.supervisor.pid).status() == psutil.STATUS_STOPPED
        return is_suspended and bool(psutil.Process(mark.init.pid).children())
    except psutil.Error:
        return False


async def remove_orphans(containers_dir: Path, ids: Collection[str]) -> None:
    """End and remove what lies in the containers' directory with none of these ids."""
    for path in list(containers_dir.iterdir()):
        if path.name not in ids:
            await _end_orphan(ContainerDirectory(path))
            try:
                await ContainerDirectory(path).remove()
            except Error as error:
                log.warning("%s", error)


async def _end_orphan(directory: ContainerDirectory) -> None:
    """Where it has no cgroup, only its supervisor knows it. That hangs up once it has ended."""
    with (
        suppress(Error),
        directory.connect() as connection,
        anyio.move_on_after(_SETTLE_SECONDS),
    ):
        protocol.send(connection, "stop", grace=0, reason="stopped")
        while True:
            await anyio.wait_readable(connection)
            with suppress(BlockingIOError):
                if protocol.receive(connection) is None:
                    return


async def settle(containers: Sequence[ManagedContainer]) -> None:
    """Wait until each runs, has ended or stands in the queue again, so that order is kept."""

    async def wait_for_all(
        resting: Collection[State], among: Sequence[ManagedContainer] = containers
    ) -> None:
        for container in among:
            while container.state not in resting:
                await container.changed.next()

    resting = (State.CREATED, State.QUEUED, State.RUNNING, State.PAUSED, State.TERMINATED)
    for seconds in sorted({each.backend.recovery_seconds for each in containers}, reverse=True):
        among = [each for each in containers if each.backend.recovery_seconds == seconds]
        with anyio.move_on_after(seconds):
            await wait_for_all((*resting, State.PROVISIONING), among)
    with anyio.move_on_after(_PROVISION_SECONDS):
        await wait_for_all(resting)
    for container in containers:
        if (supervisor := container.supervisor) and not supervisor.ended:
            for text in container.directory.check_sizes(supervisor.log_size, has_ended=False):
                container.warn(text)
