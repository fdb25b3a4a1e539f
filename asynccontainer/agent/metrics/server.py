"""`GET /metrics`.

prometheus-client's own server wakes twice a second, and gives each peer a thread for ever.
"""

import logging
import socket
from contextlib import suppress

import anyio
import anyio.to_thread
from prometheus_client import generate_latest

from asynccontainer.agent.metrics.snapshot import Snapshot
from asynccontainer.agent.metrics.timings import Timings
from asynccontainer.engine.service import LocalService

_log = logging.getLogger(__name__)

_MOST_PEERS = 32
_PEER_SECONDS = 30
_REQUEST_BYTES = 16384
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricsServer:
    """The HTTP server that Prometheus scrapes."""

    def __init__(self, service: LocalService, last_event: int) -> None:
        self._service = service
        self._timings = Timings(service, last_event)
        self._peers: list[anyio.CancelScope] = []
        self._measuring = anyio.Lock()
        self._page = b""

    async def serve(self, listener: socket.socket) -> None:
        """Answer scrapers until cancelled."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._timings.follow)
            while True:
                await anyio.wait_readable(listener)
                try:
                    peer, _ = listener.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError:  # No descriptor is left, for now.
                    await anyio.sleep(0.1)
                    continue
                # The oldest makes way, so that idle peers keep nobody out.
                if len(self._peers) >= _MOST_PEERS:
                    self._peers.pop(0).cancel()
                self._peers.append(scope := anyio.move_on_after(_PEER_SECONDS))
                tasks.start_soon(self._attend, peer, scope)

    async def _attend(self, peer: socket.socket, scope: anyio.CancelScope) -> None:
        with peer, scope, suppress(OSError):
            peer.setblocking(False)
            rest = memoryview(await self._answer(await _read_request(peer)))
            while rest:
                await anyio.wait_writable(peer)
                with suppress(BlockingIOError):
                    rest = rest[peer.send(rest) :]
        with suppress(ValueError):
            self._peers.remove(scope)

    async def _answer(self, words: list[bytes]) -> bytes:
        if len(words) != 3 or not words[2].startswith(b"HTTP/1."):
            return _response("400 Bad Request", b"expected an HTTP/1 request\n")
        if words[0] != b"GET":
            return _response("405 Method Not Allowed", b"use GET\n")
        if words[1].partition(b"?")[0] != b"/metrics":
            return _response("404 Not Found", b"the metrics are at /metrics\n")
        try:
            return _response("200 OK", await self._measure())
        except Exception:  # It would end the agent.
            _log.exception("cannot gather the metrics")
            return _response("500 Internal Server Error", b"see the agent's log\n")

    async def _measure(self) -> bytes:
        known = self._page
        async with self._measuring:
            if self._page is known:  # Those who waited share the page of the one before.
                snapshot = await Snapshot.take(self._service, self._timings)
                self._page = await anyio.to_thread.run_sync(generate_latest, snapshot)
            return self._page


async def _read_request(peer: socket.socket) -> list[bytes]:
    """The words of the request's first line, or none if it is cut short or too long."""
    head = b""
    while b"\n\r\n" not in head and b"\n\n" not in head:
        await anyio.wait_readable(peer)
        with suppress(BlockingIOError):
            head += (more := peer.recv(_REQUEST_BYTES))
            if not more or len(head) > _REQUEST_BYTES:
                return []
    return head.partition(b"\n")[0].split()


def _response(status: str, body: bytes) -> bytes:
    lines = [
        f"HTTP/1.1 {status}",
        f"Content-Type: {_CONTENT_TYPE}",
        f"Content-Length: {len(body)}",
        "Allow: GET",
        "Connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body
