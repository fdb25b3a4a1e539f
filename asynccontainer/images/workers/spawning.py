"""The process of a pull's or a fetch's worker."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import msgspec

from asynccontainer.auth.userns import user_namespace
from asynccontainer.errors import HostError
from asynccontainer.images.sources.model import Access
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.messages import (
    Failed,
    FoundConfig,
    FoundImage,
    Proven,
    Read,
    Unpacked,
    WorkerReport,
    WorkerRequest,
)
from asynccontainer.runtime.interpreter import python_command, python_environment
from asynccontainer.spec.sandbox import Fetch

# The largest config, with every byte escaped.
_LONGEST_LINE = 64 << 20
_EXIT_SECONDS = 5


@asynccontextmanager
async def worker_process(
    task: str, function: str, *arguments: str, descriptors: Sequence[int] = ()
) -> AsyncIterator[asyncio.subprocess.Process]:
    """It is dead afterwards. Secrets reach it through its input alone."""
    try:
        with anyio.CancelScope(shield=True):
            process = await asyncio.create_subprocess_exec(
                *python_command(function, *arguments, libraries=filter(os.path.isabs, sys.path)),
                pass_fds=descriptors,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                limit=_LONGEST_LINE,
                cwd="/",
                env=python_environment(),
                start_new_session=True,
            )
    except OSError as error:
        raise HostError(f"cannot start a {task}'s worker with {sys.executable}: {error}") from None
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any credential helper.
        # A process inside a sync ends only once that has.
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            await process.communicate()


def describe_end(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    def send(self, request: WorkerRequest) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(messages.encode(request))

    async def receive(self) -> FoundImage | FoundConfig | Read | Unpacked | Proven:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            cause = describe_end(await self._process.wait())
            raise HostError(f"the pull's worker {cause}\nCheck the host's free memory.")
        report: WorkerReport = messages.decode(line, WorkerReport)
        if isinstance(report, Failed):
            raise report.error()
        return report


@asynccontextmanager
async def spawn_worker() -> AsyncIterator[Worker]:
    namespace = user_namespace()
    joined = [namespace.descriptor()] if namespace else []
    arguments = map(str, [os.getpid(), *joined])
    async with worker_process(
        "pull", "images.workers.pull:main", *arguments, descriptors=joined
    ) as process:
        yield Worker(process)


class FetchRequest(msgspec.Struct, frozen=True):
    engine_pid: int
    directory: str
    fetches: list[Fetch]
    access: Access


async def fetch_into(directory: Path, fetches: Sequence[Fetch], access: Access) -> None:
    request = FetchRequest(os.getpid(), str(directory), list(fetches), access)
    async with worker_process("fetch", "images.workers.fetch:main") as process:
        failure, _ = await process.communicate(messages.encode(request))
    if failure.endswith(b"\n"):
        raise messages.decode(failure, messages.Failed).error()
    if code := process.returncode:
        raise HostError(f"the fetch's worker {describe_end(code)}")
