"""One end of a connection, on the event loop."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from asynccontainer.protocol import frames, sockets
from asynccontainer.runtime.protocol import has_hung_up


class Disconnected(Exception):
    """The other end has closed the connection."""


class AsyncConnection:
    """A connected socket with unbuffered, cancellable sends and receives."""

    def __init__(
        self,
        connection: socket.socket,
        unread: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`unread(size)` is entered while a send blocks, so that rate limits can count it."""
        self._unread = unread
        connection.setblocking(False)
        self._socket = connection
        self._loop = asyncio.get_running_loop()

    async def send(self, data: bytes, passed: socket.socket | None = None) -> None:
        """Send all of `data`. Nothing is buffered, so a peer that never reads costs no memory."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[sockets.send(self._socket, rest, passed) :]
                passed = None
            except BlockingIOError:
                with self._unread(len(data)):
                    await _ready(self._socket, self._loop.add_writer, self._loop.remove_writer)
            except OSError:
                raise Disconnected from None

    async def receive(self, keep: Callable[[socket.socket], None] | None = None) -> bytes:
        """The next bytes. `keep` gets a socket that comes along; without it, that is closed."""
        while True:
            # Waiting first gives other tasks their turn, however fast the peer is.
            await readable(self._socket)
            try:
                data = sockets.receive(self._socket, frames.READ_SIZE, keep)
            except BlockingIOError:
                continue
            except OSError:
                raise Disconnected from None
            if not data:
                raise Disconnected
            return data

    @contextmanager
    def on_hang_up(self, react: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `react` once if the peer closes or sends anything."""

        def notice() -> None:
            self._loop.remove_reader(self._socket.fileno())
            react()

        self._loop.add_reader(self._socket.fileno(), notice)
        try:
            yield
        finally:
            self._loop.remove_reader(self._socket.fileno())

    def has_hung_up(self) -> bool:
        """Whether the peer has closed its end."""
        return has_hung_up(self._socket)

    def close(self) -> None:
        """End the connection."""
        # Closing alone would leave the connection with any forked child.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


async def readable(connection: socket.socket) -> None:
    """Wait until a socket can be read."""
    loop = asyncio.get_running_loop()
    await _ready(connection, loop.add_reader, loop.remove_reader)


async def _ready(
    connection: socket.socket,
    watch: Callable[[int, Callable[[], None]], None],
    unwatch: Callable[[int], bool],
) -> None:
    ready = asyncio.Event()
    descriptor = connection.fileno()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)
