"""Waiting for the kernel to report a change in a cgroup."""

import os
import select
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import anyio

from asynccontainer.linux import cgroups
from asynccontainer.linux.descriptors import held
from asynccontainer.runtime.exec.oom import Tally

# Seconds. v1 reports an OOM before it has chosen a victim, and reports nothing once it has.
_PAUSES_AFTER_EVENT = (0.002, 0.01, 0.05, 0.25, 1, 5)
# Seconds. Nothing reports that a supervisor has judged a kill.
_JUDGING_PAUSE = 0.05
# The parts of its limit at which a v1 cgroup reports that its use of memory has changed.
_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)


async def until_counter(directory: str, name: str, counter: str, *, is_zero: bool) -> None:
    """Return once that line of a v2 events file is zero, or is not."""
    # The file is always readable, and the event loop cannot wait for POLLPRI by itself.
    with open(f"{directory}/{name}", "rb", buffering=0) as file, select.epoll() as changes:  # noqa: ASYNC230
        changes.register(file, select.EPOLLPRI)
        while True:
            value = cgroups.counters(os.pread(file.fileno(), 4096, 0).decode())[counter]
            if (value == 0) == is_zero:
                return
            await anyio.wait_readable(changes.fileno())


def oom_kills_v2(directory: str) -> tuple[int, bool]:
    """A v2 cgroup's OOM kills that were not execs', and whether more are yet to be judged."""
    kills = cgroups.counters(cgroups.read(directory, "memory.events"))["oom_kill"]
    of_execs, judged = Tally.read(directory) if kills else Tally()
    judged = kills if judged is None else judged
    return max(0, judged - of_execs), kills > judged


async def until_oom_kill_v2(directory: str) -> None:
    """Wait until the OOM killer has ended a process of a v2 cgroup that is not an exec's."""
    path = f"{directory}/memory.events"
    with held(os.open(path, os.O_RDONLY)) as file, select.epoll() as changes:
        changes.register(file, select.EPOLLPRI)
        while True:
            os.pread(file, 4096, 0)  # Which takes the last event.
            kills, is_judging = oom_kills_v2(directory)
            if kills:
                return
            with anyio.move_on_after(_JUDGING_PAUSE if is_judging else None):
                await anyio.wait_readable(changes.fileno())


def oom_kills_v1(directory: str) -> int:
    """How many processes of a v1 cgroup the OOM killer has ended."""
    return cgroups.counters(cgroups.read(directory, "memory.oom_control"))["oom_kill"]


async def until_oom_kill_v1(directory: str) -> None:
    """Wait until the OOM killer has ended a process of a v1 cgroup."""
    with _new_eventfd() as eventfd:
        _subscribe_v1(eventfd, directory, "memory.oom_control", "")
        pauses: list[float] = []
        # An event alone proves nothing: it also comes when a cgroup above runs out.
        while not oom_kills_v1(directory):
            with anyio.move_on_after(pauses.pop(0) if pauses else None):
                await anyio.wait_readable(eventfd)
                os.eventfd_read(eventfd)
                pauses = list(_PAUSES_AFTER_EVENT)


@contextmanager
def memory_pressure(
    version: int, directory: str, size: int
) -> Iterator[Callable[[], Awaitable[None]]]:
    """Give a function that returns if the cgroup has come near its limit since the last call."""
    with ExitStack() as stack:
        if version == 1:
            ready = stack.enter_context(_new_eventfd())
            sizes = (int(size * part) for part in _THRESHOLDS)
            _subscribe_v1(ready, directory, "memory.usage_in_bytes", *sizes)
            # File cache keeps the use at the limit, and then only its reclaim shows growth.
            _subscribe_v1(ready, directory, "memory.pressure_level", "low,local")
        else:
            file = stack.enter_context(open(f"{directory}/memory.events.local", "rb", buffering=0))
            changes = stack.enter_context(select.epoll())
            changes.register(file, select.EPOLLPRI)
            ready = changes.fileno()

        async def wait() -> None:
            await anyio.wait_readable(ready)
            if version == 1:
                os.eventfd_read(ready)
            else:
                os.pread(file.fileno(), 4096, 0)

        yield wait


def _new_eventfd() -> AbstractContextManager[int]:
    return held(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))


def _subscribe_v1(eventfd: int, directory: str, name: str, *arguments: object) -> None:
    with held(os.open(f"{directory}/{name}", os.O_RDONLY)) as control:
        lines = (f"{eventfd} {control} {argument}" for argument in arguments)
        cgroups.write(directory, "cgroup.event_control", *lines)
