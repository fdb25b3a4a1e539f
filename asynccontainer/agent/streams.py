"""The methods that carry a container's input and output."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Annotated, Any

from msgspec import Meta

from asynccontainer.agent import protocol
from asynccontainer.agent.calls import Call, OnContainer
from asynccontainer.engine.reports.output import Reader
from asynccontainer.errors import NotFoundError
from asynccontainer.spec.execs import parse_exec
from asynccontainer.status import LogChunk, State, Status

_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class _Reading(OnContainer):
    offset: _Count = 0
    tail: _Count | None = None

    @asynccontextmanager
    async def _holding(self, call: Call) -> AsyncIterator[Reader]:
        """Have the container wait for this client, until it hangs up or its process ends."""
        reader = await call.agent.service.reader(self.ref, call.pid, self.offset)
        try:
            yield reader
        except BaseException:
            if call.link.has_hung_up():
                reader.leave()
            else:
                reader.interrupt()
            raise
        reader.finish()

    async def _send_log(
        self, call: Call, reader: Reader | None, *, follow: bool, since: float = 0
    ) -> None:
        """Send the tail, or what follows the offset."""
        chunks = call.service.logs(self.ref, offset=self.offset, tail=self.tail, follow=follow)
        async with aclosing(chunks):
            async for chunk in chunks:
                self.offset = chunk.offset
                if not chunk.data:
                    await self._notice_change(call)
                elif chunk.time >= since:
                    await call.link.send(_frame(chunk))
                if reader:
                    reader.move(chunk.offset)
                # A long log and a quick reader would starve the others.
                await (call.allowance.give_way() if call.allowance else asyncio.sleep(0))

    async def _send_tail(self, call: Call, reader: Reader | None, since: float = 0) -> None:
        """Even an empty tail gives an offset, or a repeat would miss what was printed since."""
        if self.tail is not None:
            await self._send_log(call, reader, follow=False, since=since)
            self.tail = None
            await call.link.send(protocol.output_frame("stdout", b"", 0, self.offset))

    async def _notice_change(self, call: Call) -> None:
        """The output may have begun to wait for the disk."""


def _frame(chunk: LogChunk) -> bytes:
    return protocol.output_frame(chunk.stream, chunk.data, chunk.time, chunk.offset, chunk.is_gap)


class Logs(_Reading):
    follow: bool = False
    since: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    hold: bool = False

    async def perform(self, call: Call) -> None:
        async with self._holding(call) if self.hold else nullcontext() as reader:
            if self.follow:
                await self._send_tail(call, reader, self.since or 0)
            await self._send_log(call, reader, follow=self.follow, since=self.since or 0)


class Attach(_Reading):
    async def perform(self, call: Call) -> Status:
        # One watch from start to end gives the final status even if somebody removes the container.
        async with (
            self._holding(call) as reader,
            aclosing(call.service.changes(self.ref)) as changes,
        ):
            await self._send_tail(call, reader)
            status = await anext(changes)
            while status.state != State.TERMINATED:
                await call.send(protocol.STATUS, status)
                if status.state == State.RUNNING or status.restarts:
                    break
                status = await anext(changes)
            await self._send_log(call, reader, follow=True)
            while status.state != State.TERMINATED:
                status = await anext(changes)
        return status

    async def _notice_change(self, call: Call) -> None:
        with suppress(NotFoundError):
            status = await call.service.status(self.ref)
            if self.tail is None and status.state == State.RUNNING and status.message:
                await call.send(protocol.STATUS, status)


class Exec(OnContainer):
    request: dict[str, Any]

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.exec(self.ref, parse_exec(self.request))


class Input(OnContainer):
    once: bool = False

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.input(self.ref, self.once)
