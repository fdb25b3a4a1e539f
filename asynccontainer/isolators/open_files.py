"""Staying below the limit on open files, at which no container could be ended or removed."""

import asyncio
from collections.abc import Set

from asynccontainer.errors import HostError
from asynccontainer.isolators.base import Host, Isolator, Need, Waiting, Workload
from asynccontainer.linux.descriptors import make_room, near_open_files_limit, open_files_limit

FOR_A_LAUNCH = 64
# The most that one container takes while it is built.
_WHILE_BUILDING = 12
# Kept for connections, log readers and execs, and for the program around a Containerizer.
_MOST_RESERVED = 256
_RECHECK_SECONDS = 1


class OpenFilesIsolator(Isolator):
    """Keeps a container in the queue until the engine has descriptors for it."""

    name = "open-files"
    backends = ("native", "docker")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._building: set[str] = set()
        self._recheck: asyncio.TimerHandle | None = None

    def needs(self, workload: Workload) -> Need:
        return Need(is_precondition=True)

    async def admit(self, workload: Workload, spoken_for: Set[str]) -> Waiting | None:
        reserved = max(min(open_files_limit() // 4, _MOST_RESERVED), FOR_A_LAUNCH)
        if make_room(reserved + _WHILE_BUILDING * (len(self._building) + 1)):
            self._building.add(workload.id)
            return None
        # Nothing tells the queue when a connection, or a file of the program, is closed.
        if self._recheck:
            self._recheck.cancel()
        self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self.host.wake)
        return Waiting(message=near_open_files_limit())

    async def prepare(self, workload: Workload) -> None:
        if not make_room(FOR_A_LAUNCH):
            raise HostError(near_open_files_limit())

    async def isolate(self, workload: Workload, pid: int) -> None:
        self._building.discard(workload.id)
        if self._recheck:
            self._recheck.cancel()
            self._recheck = None
            self.host.wake()

    async def release(self, workload: Workload) -> None:
        self._building.discard(workload.id)

    async def close(self) -> None:
        if self._recheck:
            self._recheck.cancel()
