"""The `Service` of an agent, for asyncio. Every call rides through a restart of the agent."""

import asyncio
import logging
import socket
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, closing, suppress
from typing import Any

import anyio.to_thread
import msgspec

from asynccontainer.client import exchange as stalls
from asynccontainer.client.exchange import Exchange, Submissions
from asynccontainer.client.locator import Locator
from asynccontainer.errors import Error
from asynccontainer.linux.descriptors import open_files_limit
from asynccontainer.protocol.connection import AsyncConnection, Gone
from asynccontainer.protocol.methods import Lifetime, Service
from asynccontainer.protocol.sockets import Connection
from asynccontainer.spec import Spec
from asynccontainer.spec.execs import ExecRequest
from asynccontainer.status import (
    Event,
    Gpu,
    GpuTime,
    Image,
    LayerProgress,
    LogChunk,
    Pruned,
    State,
    Status,
    Usage,
)

# A reader with no connection of its own fetches a log in pieces of this size.
_PIECE_BYTES = 1 << 20
# A reader that holds the log only collects it, so it need not be prompt.
_HELD_LOG_SECONDS = 5

_log = logging.getLogger(__name__)


@asynccontextmanager
async def open_remote(explicit: dict[str, str]) -> AsyncIterator[Service]:
    with closing(Remote(explicit)) as remote:
        yield remote


class Remote:
    def __init__(self, explicit: dict[str, str]) -> None:
        self._locator = Locator(explicit, by_program=True)
        self._search: asyncio.Task[None] | None = None
        self._submissions = Submissions()
        self._budget = ConnectionBudget()
        self._poller = StatusPoller(self.containers)
        self._connected: set[Exchange] = set()
        self._stall_check: asyncio.TimerHandle | None = None
        self._stall: str | None = None

    def close(self) -> None:
        self._poller.close()
        if self._stall_check:
            self._stall_check.cancel()
        if self._search:
            self._search.cancel()

    async def submit(
        self,
        spec: Spec,
        *,
        id: str,
        lifetime: Lifetime = "kept",
        caller: int | None = None,
        environment: Mapping[str, str] = {},
        attached: bool = False,
        window: tuple[int, int] | None = None,
    ) -> Status:
        """The agent learns the caller from the socket."""
        params: dict[str, object] = {
            "id": id,
            "spec": spec.to_dict(),
            "lifetime": lifetime,
            "environment": dict(environment),
            "attached": attached,
            "window": window,
        }
        exchange = self._exchange("submit", **params)
        async for _ in self._run(exchange):
            pass
        status = _status(exchange.result)
        if status.image:
            self._submissions.add(id, params, exchange)
        return status

    async def launched(self, ref: str) -> Status:
        status = _status(await self._call("launched", ref=ref))
        self._submissions.discard(ref)
        return status

    async def status(self, ref: str) -> Status:
        return _status(await self._call("status", ref=ref))

    async def changes(self, ref: str) -> AsyncGenerator[Status, None]:
        told = None
        while self._budget.watches.locked():
            status = await (self._poll(told.id) if told else self.status(ref))
            if status != told:
                yield (told := status)
            if status.state == State.TERMINATED:
                return
        async with aclosing(self._watch(self._exchange("changes", ref=ref))) as items:
            async for item in items:
                yield _status(item)

    async def wait(self, ref: str) -> Status:
        status = None
        while self._budget.watches.locked():
            status = await (self._poll(status.id) if status else self.status(ref))
            if status.state == State.TERMINATED:
                return status
        exchange = self._exchange("wait", ref=ref)
        async for _ in self._watch(exchange):
            pass
        return _status(exchange.result)

    async def logs(
        self,
        ref: str,
        *,
        offset: int = 0,
        follow: bool = False,
        tail: int | None = None,
        hold: bool = False,
        since: float | None = None,
    ) -> AsyncGenerator[LogChunk, None]:
        status, due = None, 0.0
        while follow and self._budget.watches.locked():
            status = await (self._poll(status.id) if status else self.status(ref))
            has_ended = status.state == State.TERMINATED
            if has_ended or (status.started and time.monotonic() >= due):
                async with aclosing(self._read_so_far(ref, offset, tail, hold)) as chunks:
                    async for chunk in chunks:
                        offset = chunk.offset
                        if tail != 0 and chunk.time >= (since or 0):
                            yield chunk
                due = time.monotonic() + (_HELD_LOG_SECONDS if hold else 0)
            if has_ended:
                return
            tail = None  # All that it writes from now on is new.
        exchange = self._exchange(
            "logs", ref=ref, offset=offset, follow=follow, tail=tail, hold=hold, since=since
        )
        async with aclosing((self._watch if follow else self._run)(exchange)) as items:
            async for item in items:
                yield _chunk(item)

    async def _read_so_far(
        self, ref: str, offset: int, tail: int | None, hold: bool
    ) -> AsyncGenerator[LogChunk, None]:
        """A follower may pause for ever, so it gets its chunks once the connection is closed."""
        # An empty tail would give no offset to go on from, so it is read as the last line.
        lines = 1 if tail == 0 else tail
        while True:
            exchange = self._exchange("logs", ref=ref, offset=offset, tail=lines, hold=hold)
            piece, size = [], 0
            async with aclosing(self._run(exchange)) as items:
                async for item in items:
                    if hold:  # Hanging up would end the hold, and such a reader never pauses.
                        yield _chunk(item)
                        continue
                    piece.append(chunk := _chunk(item))
                    if (size := size + len(chunk.data)) >= _PIECE_BYTES:
                        break
            for chunk in piece:
                yield chunk
            if exchange.done:
                return
            offset, lines = piece[-1].offset, None

    async def _poll(self, id: str) -> Status:
        """The container's status after a pause."""
        status = await self._poller.next(id)
        if status is None or self._submissions.is_owed(id):
            return await self.status(id)
        return status

    async def exec(self, ref: str, request: ExecRequest) -> socket.socket:
        line: socket.socket = await self._call(
            "exec", ref=ref, request=msgspec.to_builtins(request)
        )
        return line

    async def input(self, ref: str, once: bool) -> socket.socket:
        line: socket.socket = await self._call("input", ref=ref, once=once)
        return line

    async def stop(self, ref: str, grace: float | None = None) -> Status:
        return _status(await self._call("stop", ref=ref, grace=grace))

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        await self._call("kill", ref=ref, signal=signal, **{"forwarded": True} if forwarded else {})

    async def cancel(self, refs: list[str]) -> list[str]:
        return msgspec.convert(await self._call("cancel", refs=refs), list[str])

    async def files(self, ref: str) -> socket.socket:
        worker: socket.socket = await self._call("files", ref=ref)
        return worker

    async def remove(self, ref: str, force: bool = False) -> None:
        self._submissions.discard(ref)
        await self._call("remove", ref=ref, force=force)

    async def prune(
        self,
        all_images: bool = False,
        *,
        all_users: bool = False,
        older_than: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        options = {"all_users": all_users, "older_than": older_than, "dry_run": dry_run}
        return msgspec.convert(await self._call("prune", all_images=all_images, **options), Pruned)

    async def containers(self, all: bool = False) -> list[Status]:
        return msgspec.convert(await self._call("containers", all=all), list[Status])

    async def stats(self, ref: str) -> Usage:
        return msgspec.convert(await self._call("stats", ref=ref), Usage)

    async def last_event(self, before: float | None = None) -> int:
        return msgspec.convert(await self._call("last_event", before=before), int)

    async def events(self, after: int, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        exchange = self._exchange("events", after=after, follow=follow)
        async with aclosing((self._carry if follow else self._run)(exchange)) as items:
            async for event in items:
                yield msgspec.convert(event, Event)

    async def gpu_queue(self) -> list[Status]:
        return msgspec.convert(await self._call("gpu_queue"), list[Status])

    async def gpus(self) -> list[Gpu]:
        return msgspec.convert(await self._call("gpus"), list[Gpu])

    async def usage(self, borders: list[float]) -> list[GpuTime]:
        return msgspec.convert(await self._call("usage", borders=borders), list[GpuTime])

    async def drain_gpus(self, gpus: list[str], *, drained: bool) -> None:
        await self._call("drain_gpus", gpus=gpus, drained=drained)

    async def pull(
        self, image: str, *, environment: Mapping[str, str] = {}
    ) -> AsyncGenerator[list[LayerProgress] | Image, None]:
        exchange = self._exchange("pull", image=image, environment=dict(environment))
        async with aclosing(self._run(exchange)) as items:
            async for layers in items:
                yield msgspec.convert(layers, list[LayerProgress])
        yield msgspec.convert(exchange.result, Image)

    async def images(self) -> list[Image]:
        return msgspec.convert(await self._call("images"), list[Image])

    async def remove_image(self, ref: str) -> int:
        return msgspec.convert(await self._call("remove_image", ref=ref), int)

    def _exchange(self, method: str, **params: object) -> Exchange:
        return Exchange(self._locator, method, params, _status)

    async def _call(self, method: str, **params: object) -> Any:
        exchange = self._exchange(method, **params)
        async for _ in self._run(exchange):
            pass
        return exchange.result

    async def _run(self, exchange: Exchange) -> AsyncGenerator[Any, None]:
        async with self._budget.call(exchange.method), aclosing(self._carry(exchange)) as items:
            async for item in items:
                yield item

    async def _watch(self, exchange: Exchange) -> AsyncGenerator[Any, None]:
        async with self._budget.watches, aclosing(self._carry(exchange)) as items:
            async for item in items:
                yield item

    async def _carry(self, exchange: Exchange) -> AsyncGenerator[Any, None]:
        exchange.await_agent()  # Its wait for a connection was not the agent's doing.
        self._connected.add(exchange)
        self._check_for_stall_soon()
        try:
            while True:
                connection = await self._connect(after_loss=exchange.losses > 0)
                with connection:
                    if params := self._submissions.to_repeat(exchange, connection):
                        await self._resubmit(params)
                    async with aclosing(converse(connection, exchange)) as items:
                        async for item in items:
                            yield item
                if exchange.done:
                    return
                exchange.lost()
        finally:
            self._connected.remove(exchange)

    def _check_for_stall_soon(self) -> None:
        if self._stall_check is None:
            loop = asyncio.get_running_loop()
            self._stall_check = loop.call_later(stalls.CHECK_SECONDS, self._check_for_stall)

    def _check_for_stall(self) -> None:
        stall = self._stall_check = None
        if self._connected:
            stall = max(self._connected, key=Exchange.seconds_unanswered).stall()
            self._check_for_stall_soon()
        if stall and stall != self._stall:
            _log.warning("%s", stall)
        self._stall = stall

    async def _resubmit(self, params: dict[str, object]) -> None:
        """Give a new agent the environment for a pull, which no agent stores."""
        connection = await self._connect(after_loss=True)
        # Whatever goes wrong here, the call that waits for the container learns of it.
        with suppress(Error):
            async for _ in converse(connection, self._exchange("resubmit", **params)):
                pass

    async def _connect(self, *, after_loss: bool) -> Connection:
        # An agent that has answered before, and that we cannot start, may be restarting.
        after_loss |= self._locator.settings_agreed and not self._locator.may_start_agent
        while not (connection := self._locator.connect(blocking=False)):
            # However many calls have lost the agent, one thread looks for it.
            if self._search is None or self._search.done():
                self._search = asyncio.create_task(self._find_agent(after_loss))
                self._search.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._search)
            if not self._locator.may_start_agent and (connection := await self._queue_up()):
                break
        return connection

    async def _queue_up(self) -> Connection | None:
        """Only a blocking call gets a turn at a backlog that somebody else keeps full."""
        return await anyio.to_thread.run_sync(self._locator.connect, abandon_on_cancel=True)

    async def _find_agent(self, after_loss: bool) -> None:
        await anyio.to_thread.run_sync(
            lambda: self._locator.reach(after_loss=after_loss).close(), abandon_on_cancel=True
        )


async def converse(connection: Connection, exchange: Exchange) -> AsyncGenerator[Any, None]:
    """Carry the exchange until it is done or the connection ends, and close the connection."""
    with closing(AsyncConnection(connection)) as link, suppress(Gone):
        with suppress(Gone):  # A refusal may be waiting to be read.
            await link.send(exchange.begin())
        while not exchange.done:
            for _, item in exchange.feed(await link.receive(exchange.keep)):
                yield item


def _chunk(item: tuple[Any, bytes, float, int, bool]) -> LogChunk:
    stream, data, written, end, is_gap = item
    return LogChunk(stream=stream, data=data, time=written, offset=end, is_gap=is_gap)


def _status(data: dict[str, Any]) -> Status:
    return msgspec.convert(data, Status)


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
