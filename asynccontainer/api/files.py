"""A container's methods for files. The blocking work runs in a thread."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio.to_thread

from asynccontainer.api.session import Session
from asynccontainer.errors import Error
from asynccontainer.runtime.copy import client
from asynccontainer.runtime.copy.wire import Broken

_Path = str | os.PathLike[str]
_T = TypeVar("_T")
_LONGEST_PATH = 4095


class WithFiles:
    _session: Session
    _id: str

    async def read_file(self, path: _Path, *, limit: int = 256 << 20) -> bytes:
        """A regular file's contents. One of more than `limit` bytes is refused."""
        if type(limit) is not int or not 0 <= limit < 1 << 63:
            raise Error(f"limit must be a number of bytes, 0 or more, not {limit!r:.80}")
        return await self._move(client.read_file, _text(path), limit)

    async def write_file(self, path: _Path, data: bytes | bytearray | memoryview | str) -> None:
        """Create or replace a file, and make the folders that it lacks. Text goes as UTF-8."""
        try:
            view = memoryview(data.encode() if isinstance(data, str) else data).cast("B")
        except (TypeError, ValueError) as error:
            raise Error(f"data must be bytes or text: {error}") from None
        await self._move(client.write_file, _text(path), view)

    async def copy_in(self, source: _Path, target: _Path, *, follow_link: bool = False) -> None:
        """Copy a file or folder from the host, as `cp` does."""
        await self._move(client.copy_in, _text(source), _text(target), bool(follow_link))

    async def copy_out(self, source: _Path, target: _Path, *, follow_link: bool = False) -> None:
        """Copy a file or folder to the host, as `cp` does."""
        await self._move(client.copy_out, _text(source), _text(target), bool(follow_link))

    async def _move(self, work: Callable[..., _T], *arguments: Any) -> _T:
        if work in (client.read_file, client.write_file):
            with suppress(Broken):  # These mean the same again, so they ride through a restart.
                return await self._move_once(work, *arguments)
        return await self._move_once(work, *arguments)

    async def _move_once(self, work: Callable[..., _T], *arguments: Any) -> _T:
        def in_thread() -> _T:
            with worker.dup() as own:  # After a cancellation, it outlasts the original.
                return work(own, *arguments)

        async with self._session.transferring():
            with self._session.calling() as service, await service.files(self._id) as worker:
                try:
                    return await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
                finally:
                    with suppress(OSError):
                        worker.shutdown(socket.SHUT_RDWR)


def _text(path: object) -> str:
    if isinstance(path, str | os.PathLike):
        with suppress(UnicodeError):
            raw = os.fsencode(path)
            if 0 < len(raw) <= _LONGEST_PATH and b"\0" not in raw:
                return os.fsdecode(raw)
    raise Error(f"{path!r:.80} is not a path")
