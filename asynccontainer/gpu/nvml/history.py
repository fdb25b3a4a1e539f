"""What a GPU has done between two readings, from the driver's buffers of samples."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from asynccontainer.gpu.nvml.client import Nvml, NvmlError

_DEVICE_SECONDS = 2
# A helper that hangs in the driver may never end, so what it hung on is not tried again at once.
_SHUN_SECONDS = 60


class ProcessSample(NamedTuple):
    """A process's latest work. `percent` is a mean over the buffer, which may round to 0."""

    pid: int
    time: int
    percent: int


@dataclass(frozen=True, kw_only=True)
class History:
    """What is in a GPU's buffers. Times are the driver's, and are compared only with each other."""

    is_busy: bool = False  # At this moment.
    span: tuple[int, int] | None = None  # The times of the oldest sample and the newest.
    work: frozenset[int] = frozenset()  # The times at which any of its units had a load.
    processes: frozenset[ProcessSample] | None = frozenset()  # None if NVML does not tell.
    running: frozenset[int] = frozenset()  # The pids that have it open.


@dataclass(frozen=True, kw_only=True)
class Activity:
    """What a GPU has done since the last reading."""

    has_worked: bool = False  # Or it may have, since samples were lost.
    pids: frozenset[int] | None = None  # Whose work that was, if NVML tells.
    running: frozenset[int] = frozenset()
    problem: str | None = None  # Why nothing is known.


def activity_between(before: History, after: History) -> Activity:
    """What is new in the later of two readings."""
    if before.span and after.span and not after.span[0] <= before.span[1] <= after.span[1]:
        return Activity(has_worked=True, pids=frozenset())
    has_worked = after.is_busy or bool(after.work - before.work)
    if after.processes is None:
        return Activity(has_worked=has_worked)
    new = after.processes - (before.processes or frozenset())
    return Activity(
        has_worked=has_worked or any(each.percent for each in new),
        pids=frozenset(each.pid for each in new),
        running=after.running,
    )


class ActivityReader:
    """Reads the activity of GPUs through one helper, which lasts until `close`."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._nvml = Nvml(library)
        self._is_started = False
        self._last: dict[str, History] = {}
        # GPUs that were seen to work and yet had empty buffers.
        self._unbuffered: set[str] = set()
        # By UUID, or None for all: until when it is not asked, and why.
        self._shunned: dict[str | None, tuple[float, str]] = {}

    async def read(self, uuid: str) -> Activity:
        """A GPU's activity since the last call, or at the first call all that its buffers hold."""
        for key in (None, uuid):
            until, problem = self._shunned.get(key, (0, ""))
            if time.monotonic() < until:
                return Activity(problem=problem)
        try:
            if not self._is_started:  # It may take seconds, which are no device's fault.
                await self._nvml.start()
                self._is_started = True
        except NvmlError as error:
            return self._shun(None, str(error))
        try:
            with anyio.fail_after(_DEVICE_SECONDS):
                history = msgspec.convert(await self._nvml.call("history", uuid), History)
        except TimeoutError:
            return self._shun(uuid, "NVML did not answer")
        except NvmlError as error:
            if error.code is None:
                return self._shun(uuid, str(error))
            return Activity(problem=f"NVML failed: {error}")
        return self._compare(uuid, history)

    async def close(self) -> None:
        """End the helper."""
        self._is_started = False
        await self._nvml.close()

    def _compare(self, uuid: str, history: History) -> Activity:
        before, self._last[uuid] = self._last.get(uuid, History()), history
        if history.span:
            self._unbuffered.discard(uuid)
        elif history.is_busy or uuid in self._unbuffered:
            self._unbuffered.add(uuid)
            return Activity(problem="the driver keeps no samples")
        return activity_between(before, history)

    def _shun(self, uuid: str | None, problem: str) -> Activity:
        self._is_started = False
        self._shunned[uuid] = time.monotonic() + _SHUN_SECONDS, problem
        return Activity(problem=problem)
