"""What all of an agent's methods are made of."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import anyio.to_thread
import msgspec

from asynccontainer.agent import protocol
from asynccontainer.agent.allowances import Allowance
from asynccontainer.agent.link import Link
from asynccontainer.agent.views import MemberView
from asynccontainer.engine.engine import Engine
from asynccontainer.engine.service import Service
from asynccontainer.userns.members import Member, home_of

_T = TypeVar("_T")


class Agent(Protocol):
    @property
    def service(self) -> Engine: ...

    async def receive(self, pid: int, stated: dict[str, str]) -> str | None: ...

    def check_may_leave(self, takeover: bool) -> None: ...

    def leave(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One request's surroundings. `pid` is the caller's, or 0 outside our pid namespace."""

    agent: Agent
    link: Link
    pid: int
    # Both are None for root and the agent's own user.
    member: Member | None = None
    allowance: Allowance | None = None
    # Why this caller may not ask for GPUs now.
    gpu_refusal: str | None = None

    @property
    def service(self) -> Service:
        return self.agent.service.serving(self.member)

    async def read(self, work: Callable[[], _T]) -> _T:
        """Parse what the caller sent. That looks at its paths, and a file server may hang."""
        if self.member is None or self.allowance is None:
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
        home = await self.allowance.in_thread(None, partial(home_of, self.member))
        return await self.allowance.in_thread(
            self.member, partial(MemberView(home or "/").run, work)
        )

    async def send(self, kind: int, value: object) -> None:
        await self.link.send(protocol.json_frame(kind, msgspec.to_builtins(value)))
        if self.allowance and kind == protocol.STATUS:
            await self.allowance.give_way()


class Method(msgspec.Struct, forbid_unknown_fields=True):
    async def serve(self, call: Call) -> None:
        await call.send(protocol.ACCEPTED, await self.pin(call))
        result = await self.perform(call)
        if isinstance(result, socket.socket):
            with result:  # The client gets a copy.
                await call.link.send(protocol.json_frame(protocol.RESULT, None), result)
        else:
            await call.send(protocol.RESULT, result)

    async def pin(self, call: Call) -> dict[str, object]:
        """The parameters that a repeat of this request must change to mean the same."""
        return {}

    async def perform(self, call: Call) -> object:
        raise NotImplementedError


class OnContainer(Method):
    ref: str

    async def pin(self, call: Call) -> dict[str, object]:
        # By the time of a repeat, a name may belong to a newer container.
        self.ref = (await call.service.status(self.ref)).id
        return {"ref": self.ref}
