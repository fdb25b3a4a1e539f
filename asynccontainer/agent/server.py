"""Answering on sockets. Each connection carries one request, and has a task of its own."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import anyio
from anyio.abc import TaskGroup

from asynccontainer.agent import handlers
from asynccontainer.agent.authentication import Caller, Group, admit
from asynccontainer.agent.rate_limits import LARGEST_REQUEST, RateLimit, RateLimits
from asynccontainer.auth.principal import ROOT
from asynccontainer.errors import Error, SettingsError
from asynccontainer.protocol import frames
from asynccontainer.protocol.connection import AsyncConnection, Disconnected, readable
from asynccontainer.runtime.protocol import has_hung_up
from asynccontainer.settings import Settings

_REQUEST_SECONDS = 10
_ACCEPT_RETRY_SECONDS = 0.1
_REFUSALS_AT_ONCE = 32

_log = logging.getLogger(__name__)


class Server:
    """An agent's socket server. `accepted` counts the connections that it has ever admitted."""

    def __init__(self, agent: handlers.Agent, settings: Settings, tasks: TaskGroup) -> None:
        self._agent = agent
        self._settings = settings
        self._tasks = tasks
        self._clients = 0
        self._rate_limits = RateLimits()
        self.no_clients = asyncio.Event()
        self.no_clients.set()
        self.accepted = 0

    async def accept(self, listener: socket.socket, group: Group | None = None) -> None:
        """Admit or refuse each connection to `listener`, until cancelled."""
        while True:
            await readable(listener)
            try:
                # Refusals are cheap, and must not pile up in front of somebody else's connection.
                for _ in range(_REFUSALS_AT_ONCE):
                    if self._admit(listener.accept()[0], group):
                        break
            except (BlockingIOError, ConnectionError):
                continue
            except OSError:
                # Out of descriptors or memory. The client keeps its place in the backlog.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)

    def _admit(self, peer: socket.socket, group: Group | None) -> bool:
        if group and has_hung_up(peer):
            peer.close()
            return False
        try:
            caller = admit(peer, group)
            rate_limit = None if caller.groups is None else self._rate_limits.enter(caller.uid)
        except Exception as error:
            with peer, suppress(OSError):
                refusal = _error_frame(error, in_detail=False)
                peer.send(refusal, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            return False
        self._clients += 1
        self.accepted += 1
        self.no_clients.clear()
        self._tasks.start_soon(self._serve, peer, caller, rate_limit)
        return True

    async def _serve(
        self, peer: socket.socket, caller: Caller, rate_limit: RateLimit | None
    ) -> None:
        try:
            connection = (
                AsyncConnection(peer, rate_limit.unread) if rate_limit else AsyncConnection(peer)
            )
            with closing(connection), suppress(Disconnected):
                try:
                    if rate_limit:
                        await self._answer_member(connection, caller, rate_limit)
                    else:
                        await self._answer(connection, caller)
                    return
                except Disconnected:
                    return
                except Exception as error:
                    refusal = _error_frame(error, in_detail=rate_limit is None)
                await connection.send(refusal)
        finally:
            if rate_limit:
                self._rate_limits.leave(rate_limit)
            self._clients -= 1
            if not self._clients:
                self.no_clients.set()

    async def _answer(self, connection: AsyncConnection, caller: Caller) -> None:
        if not (frame := await _first_frame(connection, frames.MAX_REQUEST)):
            return  # No error frame: a client that was only suspended then sends its request again.
        request = handlers.read_request(*frame)
        refusal = None
        if request.method.name != "shutdown":
            if self._settings._operators:  # We use a program's settings, and may be due to leave.
                await self._agent.receive(0, {})
            self._check_settings(request.settings)
            refusal = await self._agent.receive(caller.pid, request.settings)
        with anyio.CancelScope() as scope, connection.on_hang_up(scope.cancel):
            call = handlers.Call(self._agent, connection, caller.pid, ROOT, gpu_refusal=refusal)
            await handlers.serve(request, call)

    async def _answer_member(
        self, connection: AsyncConnection, caller: Caller, rate_limit: RateLimit
    ) -> None:
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            rate_limit.hold_request(size)
            held += size

        try:
            try:
                frame = await _first_frame(connection, LARGEST_REQUEST, hold)
            finally:
                rate_limit.silent -= 1
            if not frame:
                return
            with anyio.CancelScope() as scope, connection.on_hang_up(scope.cancel):
                await rate_limit.take_turn(held)
                # A member's settings are not compared: that would resolve their paths as root.
                request = handlers.read_request(*frame, by_member=True)
                principal = await rate_limit.in_thread(ROOT, caller.as_member)
                refusal = await self._agent.receive(caller.pid, {})
                call = handlers.Call(
                    self._agent, connection, caller.pid, principal, rate_limit, refusal
                )
                await handlers.serve(request, call)
        finally:
            rate_limit.drop_request(held)

    def _check_settings(self, expected: dict[str, str]) -> None:
        # Settings with identical text, the common case, need no parsing.
        others = {
            k: text for k, text in expected.items() if text != self._settings._explicit.get(k)
        }
        differences = self._settings.differences(others)
        ours = self._settings.state_dir
        if "state_dir" in others and os.path.realpath(others["state_dir"]) != str(ours.resolve()):
            differences.append(f"the agent at this --socket has the --state-dir {ours}")
        if differences:
            raise SettingsError(
                f"{'; '.join(differences)}\n"
                "leave the setting out, or end that agent with `asynccontainer agent stop`"
            )


async def _first_frame(
    connection: AsyncConnection, limit: int, hold: Callable[[int], None] = lambda _size: None
) -> tuple[int, bytes] | None:
    """The request's frame, or None at the deadline. `hold` counts each piece, and may raise."""
    decoder = frames.Decoder(limit)
    with anyio.move_on_after(_REQUEST_SECONDS):
        while not (frame := decoder.take()):
            piece = await connection.receive()
            hold(len(piece))
            decoder.feed(piece)
        return frame
    return None


def _error_frame(error: Exception, *, in_detail: bool) -> bytes:
    """An error as a frame. An unexpected one may hold secrets, so a member gets only its type."""
    if not isinstance(error, Error):
        _log.error("a request failed", exc_info=error)
        cause = f"{error!r:.200}" if in_detail else type(error).__name__
        error = Error(f"the agent failed with {cause}; its log has the details")
    described = frames.describe_error(error) | {"revision": frames.REVISION}
    return frames.json_frame(frames.ERROR, described)
