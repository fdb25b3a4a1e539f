"""Noticing that another release was installed under a live agent, and waiting until it is whole.

An agent loads modules on first use and starts helpers from the files on disk, so it must not go on.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import anyio

from asynccontainer.client.locator import agent_environment
from asynccontainer.errors import Error

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# An installer gives no sign of being done, so its files must rest for this long.
_QUIET_SECONDS = 0.5
# Less than the clients that wait at the gate will bear.
_PATIENCE_SECONDS = 100


def _stamp(path: str) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


# Every installer writes this file anew, and it holds the version.
_MARK = os.path.join(PACKAGE, "__init__.py")
_LOADED = _stamp(_MARK)
# The script that started this process, which an installer removes and writes last.
_SCRIPTS = [path for path in sys.argv[:1] if os.path.isabs(path)]


def has_begun() -> bool:
    """Whether the package on disk is no longer the one that this process loaded."""
    try:
        return _stamp(_MARK) != _LOADED
    except OSError:
        return False  # Its file system does not answer, which says nothing about its files.


async def wait_until_done(leaving: asyncio.Event) -> None:
    """Return once the new release can be run, or `leaving` is set."""
    deadline, before = time.monotonic() + _PATIENCE_SECONDS, None
    while not leaving.is_set():
        now = _survey()
        if now == before and all(now.values()) and await _can_be_imported() and now == _survey():
            return
        if time.monotonic() > deadline:
            raise Error(f"{PACKAGE} was removed or is broken; install it again, and start an agent")
        before = now
        with anyio.move_on_after(_QUIET_SECONDS):
            await leaving.wait()


def _survey() -> dict[str, object]:
    paths = [os.path.join(top, name) for top, _, names in os.walk(PACKAGE) for name in names]
    modules = [path for path in paths if path.endswith(".py")]
    return {path: _stamp(path) for path in [_MARK, *_SCRIPTS, *modules]}


async def _can_be_imported() -> bool:
    command = [sys.executable, "-P", "-c", "import asynccontainer.agent.daemon"]
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stderr=subprocess.DEVNULL, env=agent_environment()
        )
    except OSError:  # The interpreter is being replaced too.
        return False
    return await process.wait() == 0
