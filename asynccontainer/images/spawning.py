"""The engine's end of a pull's worker."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asynccontainer.auth.userns import user_namespace
from asynccontainer.errors import HostError
from asynccontainer.images import messages
from asynccontainer.images.messages import (
    Failed,
    Found,
    FoundConfig,
    Order,
    Proven,
    Read,
    Report,
    Unpacked,
)
from asynccontainer.images.processes import describe_end, worker_process


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    def tell(self, order: Order) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(messages.encode(order))

    async def hear(self) -> Found | FoundConfig | Read | Unpacked | Proven:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        if not line.endswith(b"\n"):
            cause = describe_end(await self._process.wait())
            raise HostError(f"the pull's worker {cause}\nCheck the host's free memory.")
        report: Report = messages.decode(line, Report)
        if isinstance(report, Failed):
            raise report.error()
        return report


@asynccontextmanager
async def spawn_worker() -> AsyncIterator[Worker]:
    namespace = user_namespace()
    joined = [namespace.descriptor()] if namespace else []
    arguments = map(str, [os.getpid(), *joined])
    async with worker_process(
        "pull", "images.worker:main", *arguments, descriptors=joined
    ) as process:
        yield Worker(process)
