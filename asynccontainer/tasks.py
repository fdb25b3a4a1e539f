"""Tasks that the engine owns, so that no caller's cancellation reaches them, and ways to wait."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

import anyio

from asynccontainer.engine.eager import start_eagerly

T = TypeVar("T")

log = logging.getLogger("asynccontainer")

_CLOSING_SECONDS = 5


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task whose outcome somebody will look at."""
        # A context of its own, or it would keep the caller's alive as long as its container.
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def begin(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Like `start`, but it runs at once, as far as its first wait."""
        call = start_eagerly(work)
        if isinstance(call, asyncio.Task) and not call.done():
            self._running.add(call)
            call.add_done_callback(self._forget)
        return call

    def background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task whose failure is logged."""
        task = self.start(work)
        task.add_done_callback(_log_failure)
        return task

    def start_soon(self, function: Callable[[], Awaitable[None]]) -> None:
        async def call() -> None:
            await function()

        self.background(call())

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await settle(self._running, _CLOSING_SECONDS)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Whoever waited for it may have been cancelled.


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a task of the engine failed: %s", error, exc_info=error)


async def settle(futures: Collection[asyncio.Future[Any]], seconds: float) -> None:
    """Wait a while for them to finish, and cancel none."""
    if futures:
        await asyncio.wait(futures, timeout=seconds)


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Do bounded work to its end, and only then honour a cancellation of the caller."""
    task = asyncio.ensure_future(work)
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        _log_failure(task)
        raise cancellation
    return task.result()


class Notifier:
    """Wakes whoever waits for something to change."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def fire(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def next(self) -> None:
        self._event = self._event or asyncio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()
