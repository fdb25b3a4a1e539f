"""A handle on one container."""

import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from signal import SIGINT, SIGKILL, SIGQUIT, SIGTERM

from asynccontainer.api import inputs
from asynccontainer.api.collecting import Collector
from asynccontainer.api.files import WithFiles
from asynccontainer.api.pipes import as_bytes
from asynccontainer.api.process import Process, spawned
from asynccontainer.api.session import Session
from asynccontainer.api.signals import signal_number
from asynccontainer.errors import Error
from asynccontainer.spec.execs import parse_exec
from asynccontainer.status import LogChunk, Result, Status, Usage


class Container(WithFiles):
    """Given by `launch`, `open` and `get`, and usable while their `Containerizer` is open."""

    def __init__(self, session: Session, id: str) -> None:
        self._session = session
        self._id = id

    def __repr__(self) -> str:
        return f"<Container {self._id}>"

    @property
    def id(self) -> str:
        return self._id

    async def status(self) -> Status:
        with self._session.calling() as service:
            return await service.status(self._id)

    async def stats(self) -> Usage:
        """What it uses now, or its totals once it has ended."""
        with self._session.calling() as service:
            return await service.stats(self._id)

    async def wait(self) -> Status:
        """The final status. Cancelling the wait leaves the container running."""
        with self._session.calling() as service:
            return await service.wait(self._id)

    async def stop(self, grace: float | None = None) -> Status:
        """Send SIGTERM, then SIGKILL after `grace` or the spec's `stop_grace`. Gives the end."""
        if grace is not None and not (isinstance(grace, int | float) and 0 <= grace < math.inf):
            raise Error(f"grace must be a number of seconds, 0 or more, not {grace!r:.80}")
        with self._session.calling() as service:
            await self._session.cancel_if_waiting(self._id)
            return await service.stop(self._id, grace and float(min(grace, 1e18)))

    async def kill(self, signal: int | str = SIGKILL) -> None:
        """Send a signal, by number or name, to the command."""
        number = signal_number(signal)
        with self._session.calling() as service:
            ends = number in (SIGKILL, SIGTERM, SIGINT, SIGQUIT)
            if not (ends and await self._session.cancel_if_waiting(self._id)):
                await service.kill(self._id, number)

    async def remove(self, *, force: bool = False) -> None:
        """Delete its status, logs and writable layer. A live one needs `force`, which kills it."""
        with self._session.calling() as service:
            if force:
                await self._session.cancel_if_waiting(self._id)
            await service.remove(self._id, bool(force))

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        workdir: str | None = None,
        stdin: bytes | str | None = None,
        timeout: float | str | None = None,
        max_output: int | None = None,
    ) -> Result:
        """Run a further command inside. A timeout or cancellation kills it and its descendants."""
        data = None if stdin is None else as_bytes(stdin, "stdin")
        async with self.spawn(
            command,
            env=env,
            user=user,
            workdir=workdir,
            stdin=data is not None,
            timeout=timeout,
            max_output=max_output,
        ) as process:
            writing = None if data is None else process.write_stdin(data, close=True)
            async with inputs.meanwhile(writing):
                return await process.wait()

    def spawn(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        workdir: str | None = None,
        stdin: bool = False,
        timeout: float | str | None = None,
        max_output: int | None = None,
    ) -> AbstractAsyncContextManager[Process]:
        """`exec` with streams, for `async with`. Leaving the block kills it, if it still runs."""
        fields = {"env": env, "user": user, "workdir": workdir, "stdin": stdin, "timeout": timeout}
        request = parse_exec({"command": command, **fields})
        return spawned(self._session, self._id, request, Collector(max_output))

    async def write_stdin(self, data: bytes | str, *, close: bool = False) -> None:
        """Write to the command of a spec with `"stdin": true`. `close` then ends its input."""
        rest = as_bytes(data, "data")
        with self._session.calling():
            if not await inputs.write(self._session, self._id, rest, close=bool(close)):
                raise Error(f"the container {self._id} has stopped reading its input")

    async def logs(
        self, follow: bool = False, *, tail: int | None = None, since: float | None = None
    ) -> AsyncGenerator[LogChunk, None]:
        """Its output so far, or the last `tail` lines; with `follow`, until it has ended."""
        if tail is not None and (type(tail) is not int or not 0 <= tail < 1 << 62):
            raise Error(f"tail must be a number of lines, 0 or more, not {tail!r:.80}")
        if since is not None and not (isinstance(since, int | float) and 0 <= since <= 1e18):
            raise Error(f"since must be a time in Unix seconds, not {since!r:.80}")
        with self._session.calling() as service:
            chunks = service.logs(self._id, follow=bool(follow), tail=tail, since=since)
        async with aclosing(chunks):
            while True:
                # A cancel scope must not stay open across a yield.
                with self._session.calling():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                if chunk.data:
                    yield chunk
