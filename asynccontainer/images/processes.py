"""The process of a pull's or a fetch's worker."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from asynccontainer.errors import HostError
from asynccontainer.runtime.interpreter import python_command, python_environment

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
