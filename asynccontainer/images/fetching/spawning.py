"""The engine's end of a fetch's worker."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from asynccontainer.errors import HostError
from asynccontainer.images import messages
from asynccontainer.images.processes import describe_end, worker_process
from asynccontainer.images.sources.model import Access
from asynccontainer.spec.sandbox import Fetch


class Order(msgspec.Struct, frozen=True):
    engine_pid: int
    folder: str
    fetches: list[Fetch]
    access: Access


async def fetch_into(folder: Path, fetches: Sequence[Fetch], access: Access) -> None:
    order = Order(os.getpid(), str(folder), list(fetches), access)
    async with worker_process("fetch", "images.fetching.worker:main") as process:
        failure, _ = await process.communicate(messages.encode(order))
    if failure.endswith(b"\n"):
        raise messages.decode(failure, messages.Failed).error()
    if code := process.returncode:
        raise HostError(f"the fetch's worker {describe_end(code)}")
