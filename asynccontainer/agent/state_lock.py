"""Becoming the one engine of a state directory, by taking its locks."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from asynccontainer.client import state_directory
from asynccontainer.client.asynchronous import converse
from asynccontainer.client.exchange import Exchange
from asynccontainer.client.locator import Locator
from asynccontainer.client.state_directory import POLL_SECONDS, START_SECONDS, StateDirectory
from asynccontainer.errors import Error
from asynccontainer.protocol import sockets

_ANSWER_SECONDS = 2

# A program that holds a directory may fork, as `multiprocessing` does, and then be killed. A
# child that kept these would lock out every later engine, and leave clients unanswered.
_not_for_children: set[int] = set()


def _disown() -> None:
    while _not_for_children:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _not_for_children.pop(), inheritable=False)


os.register_at_fork(after_in_child=_disown)


@contextmanager
def not_for_children(descriptor: int) -> Iterator[None]:
    """Within the block, a forked child finds /dev/null in place of this descriptor."""
    _not_for_children.add(descriptor)
    try:
        yield
    finally:
        _not_for_children.discard(descriptor)


class Withdrawn(Exception):
    """This engine gave up starting: it was told to leave, or another one already answers."""


class StateLock:
    """An engine's locks on its state directory. `gate` is `start.lock`, if it was inherited."""

    def __init__(self, state: StateDirectory, gate: int | None = None) -> None:
        self._state = state
        self._gate = gate
        self._locks: list[int] = []
        self.took_over = False

    async def begin(
        self, leaving: asyncio.Event, *, take_over: bool, check: Callable[[], None] = lambda: None
    ) -> None:
        """Take the locks. `check` may refuse the directory, before its holder is disturbed."""
        deadline = time.monotonic() + START_SECONDS

        async def pause() -> None:
            if leaving.is_set():
                raise Withdrawn
            if time.monotonic() > deadline:
                raise self._state.stuck()
            await asyncio.sleep(POLL_SECONDS)

        if self._gate is None:
            self._gate = self._state.open_gate()
        self._locks.append(self._state.open_lock(self._state.lock))
        # The directory is locked too, or deleting the lock's file would let a second engine in.
        self._locks.append(os.open(self._state.path, os.O_RDONLY | os.O_DIRECTORY))
        _not_for_children.update((self._gate, *self._locks))
        while not state_directory.try_lock(self._gate):
            await pause()
        check()
        # An engine that holds the locks and does not answer is exiting.
        while not all(map(state_directory.try_lock, self._locks)):
            if connection := sockets.connect(self._state.socket, blocking=False):
                if not take_over:
                    connection.close()
                    raise Withdrawn
                await self._ask_to_leave(connection)
                self.took_over = True
            await pause()

    async def _ask_to_leave(self, connection: socket.socket) -> None:
        """Ask the running engine to exit, and raise its error if it refuses."""
        locator = Locator({"state_dir": self._state.path})
        exchange = Exchange(locator, "shutdown", {"takeover": True}, dict)
        with anyio.move_on_after(_ANSWER_SECONDS):
            async for _ in converse(connection, exchange):
                pass

    def release_gate(self) -> None:
        """Let others start an engine, or find this one."""
        _release(self._gate)
        self._gate = None

    def take_gate(self) -> int | None:
        """Keep others from starting an engine, and give the gate. None if another has it."""
        with suppress(Error):
            self._gate = self._state.open_gate()
            if not state_directory.try_lock(self._gate):
                self.release_gate()
        return self._gate

    def unlock(self) -> None:
        """Give up the directory, but not the gate."""
        while self._locks:
            _release(self._locks.pop())

    def close(self) -> None:
        """Give up the directory and the gate."""
        self.unlock()
        self.release_gate()


def _release(descriptor: int | None) -> None:
    if descriptor is not None:
        _not_for_children.discard(descriptor)
        state_directory.release(descriptor)
