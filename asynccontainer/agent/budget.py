"""Any number of calls at once, on a bounded number of connections to the agent."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from asynccontainer.linux.limits import open_files_limit
from asynccontainer.status import Status

# Of each kind. An agent has a limit on open files too, and one on each member's connections.
_MOST_CONNECTIONS = 512
_FOR_EACH_METHOD = 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 2
_PAUSE_FOR_EACH_SECOND = 10


class ConnectionBudget:
    """Counts a client's connections.

    A call that ends by itself waits for a connection. A watch, which lasts as long as its
    container, must not: those that hold the connections may be queued behind that container.
    """

    def __init__(self) -> None:
        most = min(open_files_limit() // 8, _MOST_CONNECTIONS)
        self.watches = asyncio.Semaphore(most)
        self._calls = asyncio.Semaphore(most)
        self._reserved = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_FOR_EACH_METHOD)
        )

    @asynccontextmanager
    async def call(self, method: str) -> AsyncIterator[None]:
        """Each method has a reserve, so that slow pulls, say, cannot hold up a removal."""
        async with self._reserved[method] if self._calls.locked() else self._calls:
            yield


class StatusPoller:
    """Serves every watch that has no connection from one repeated listing."""

    def __init__(self, list_live: Callable[[], Awaitable[list[Status]]]) -> None:
        self._list_live = list_live
        self._pause = _SHORTEST_PAUSE
        self._round: asyncio.Task[dict[str, Status]] | None = None

    async def next(self, id: str) -> Status | None:
        """The container's status in the next listing, or None if it is live no more."""
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._list())
            self._round.add_done_callback(lambda task: task.cancelled() or task.exception())
        return (await asyncio.shield(self._round)).get(id)

    def close(self) -> None:
        if self._round:
            self._round.cancel()

    async def _list(self) -> dict[str, Status]:
        await asyncio.sleep(self._pause)
        began = time.monotonic()
        live = await self._list_live()
        pause = (time.monotonic() - began) * _PAUSE_FOR_EACH_SECOND
        self._pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        return {status.id: status for status in live}
