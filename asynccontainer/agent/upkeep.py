"""Keeping an engine reachable when its files are deleted under it, as by a cleaner of /tmp."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from asynccontainer.agent.authentication import Group
from asynccontainer.agent.listeners import listening
from asynccontainer.errors import Error
from asynccontainer.linux import inotify

# Time for an `rm -r` to reach the database, so that nothing is put back in its way.
_SETTLE_SECONDS = 0.2
_RETRY_SECONDS = 2

_log = logging.getLogger(__name__)


class Anchor:
    """A path, and the file that was there at first."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._found = os.lstat(path)

    def holds(self) -> bool:
        """Whether the same file is still there."""
        try:
            return os.path.samestat(self._found, os.lstat(self._path))
        except OSError:
            return False


class Sockets:
    """An engine's listening sockets, each with a task in `tasks` that accepts on it."""

    def __init__(
        self,
        groups: dict[str, Group | None],
        accept: Callable[[socket.socket, Group | None], Awaitable[None]],
        tasks: TaskGroup,
    ) -> None:
        self._groups = groups
        self._accept = accept
        self._tasks = tasks
        self._open: dict[str, tuple[Anchor, anyio.CancelScope]] = {}
        self._failures: set[str] = set()

    async def open(self) -> None:
        """Listen at every path."""
        for path in self._groups:
            self._open[path] = await self._tasks.start(self._listen, path)

    async def restore(self) -> bool:
        """Listen anew wherever a socket has gone. False if that failed somewhere."""
        for path, (anchor, scope) in self._open.items():
            if anchor.holds():
                continue
            try:
                self._open[path] = await self._tasks.start(self._listen, path)
            except (Error, OSError) as error:
                if path not in self._failures:
                    _log.warning("the socket %s was deleted; %s", path, error)
                self._failures.add(path)
            else:
                _log.warning("the socket %s was deleted; listening there again", path)
                self._failures.discard(path)
                scope.cancel()
        return not self._failures

    def close(self, path: str) -> None:
        """Stop listening at one path."""
        self._open.pop(path)[1].cancel()

    async def _listen(self, path: str, *, task_status: TaskStatus[object]) -> None:
        group = self._groups[path]
        with listening(path, group.gid if group else None) as listener:
            with anyio.CancelScope() as scope:
                task_status.started((Anchor(path), scope))
                await self._accept(listener, group)


async def follow(directories: Iterable[str], repair: Callable[[], Awaitable[bool]]) -> None:
    """Call `repair` soon after entries there have changed, and again for as long as it fails."""
    changed = asyncio.Event()
    watcher = None

    def note() -> None:
        if watcher is not None and inotify.read_changes(watcher):
            changed.set()

    loop = asyncio.get_running_loop()
    with suppress(OSError):  # The user may have run out of inotify instances.
        watcher = inotify.open_watcher()
        loop.add_reader(watcher, note)
    try:
        while True:
            changed.clear()
            is_watching = watcher is not None and _watch(watcher, directories)
            is_whole = await repair()
            with anyio.move_on_after(None if is_whole and is_watching else _RETRY_SECONDS):
                await changed.wait()
                await asyncio.sleep(_SETTLE_SECONDS)
    finally:
        if watcher is not None:
            loop.remove_reader(watcher)
            os.close(watcher)


def _watch(watcher: int, directories: Iterable[str]) -> bool:
    is_complete = True
    for directory in directories:
        try:
            inotify.watch_directory(watcher, directory)
        except OSError:
            is_complete = False
    return is_complete
