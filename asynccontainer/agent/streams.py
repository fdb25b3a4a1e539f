"""The methods that carry a container's input and output."""

import socket
from contextlib import aclosing
from typing import Annotated, Any

from msgspec import Meta

from asynccontainer.agent import protocol
from asynccontainer.agent.calls import Call, OnContainer
from asynccontainer.spec.execs import parse_exec
from asynccontainer.status import State, Status

_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class _Reading(OnContainer):
    offset: _Count = 0
    tail: _Count | None = None

    async def _send_tail(self, call: Call, lines: int, since: float | None = None) -> None:
        """Even an empty tail gives an offset, or a repeat would miss what was printed since."""
        async with aclosing(call.service.logs(self.ref, tail=lines or 1)) as chunks:
            async for chunk in chunks:
                self.offset = chunk.offset
                if lines and chunk.time >= (since or 0):
                    await call.link.send(
                        protocol.output_frame(chunk.stream, chunk.data, chunk.time, chunk.offset)
                    )
        self.tail = None
        await call.link.send(protocol.output_frame("stdout", b"", 0, self.offset))


class Logs(_Reading):
    follow: bool = False
    since: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    hold: bool = False

    async def perform(self, call: Call) -> None:
        if self.tail is not None and self.follow:
            await self._send_tail(call, self.tail, self.since)
        await call.send_logs(
            self.ref,
            offset=self.offset,
            follow=self.follow,
            tail=self.tail,
            hold=self.hold,
            since=self.since,
        )


class Attach(_Reading):
    async def perform(self, call: Call) -> Status:
        if self.tail is not None:
            await self._send_tail(call, self.tail)
        # One watch from start to end gives the final status even if somebody removes the container.
        async with aclosing(call.service.changes(self.ref)) as changes:
            status = await anext(changes)
            while status.state != State.TERMINATED:
                await call.send(protocol.STATUS, status)
                if status.state == State.RUNNING or status.restarts:
                    break
                status = await anext(changes)
            await call.send_logs(self.ref, offset=self.offset, follow=True, hold=True)
            while status.state != State.TERMINATED:
                status = await anext(changes)
        return status


class Exec(OnContainer):
    request: dict[str, Any]

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.exec(self.ref, parse_exec(self.request))


class Input(OnContainer):
    once: bool = False

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.input(self.ref, self.once)
