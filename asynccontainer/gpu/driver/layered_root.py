"""Reading a container's root before it is mounted, as the overlay will show it.

The layers are untrusted. Links are followed here, a name at a time, and never by the kernel.
"""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from asynccontainer.auth.principal import ROOT, Member, Principal, start_as
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_in_root, open_plainly

_MAX_STEPS = 256


class RootEntry(NamedTuple):
    """A file or directory of a layered root."""

    path: str  # With no link in it.
    status: os.stat_result
    layers: Sequence[str]  # Those that make it up, topmost first.


class LayeredRoot:
    """A root made of `layers`, lowest first. Only what `principal` may read is there.

    The writable layer `upper` lies in the state directory, so it is read with the engine's rights.
    """

    def __init__(
        self, layers: Sequence[str], principal: Principal, upper: str | None = None
    ) -> None:
        self._readers = dict.fromkeys(layers, principal)
        if upper:
            layers, self._readers[upper] = [*layers, upper], ROOT
        # An overlay that is mounted in a user namespace keeps its marks among users' attributes.
        is_hosts = own_ids().are_the_hosts and not isinstance(principal, Member)
        self._opaque = f"{'trusted' if is_hosts else 'user'}.overlay.opaque"
        with self._opened(layers[-1], "/") as top:
            self._top = RootEntry("/", os.fstat(top), layers[::-1])
        self._known: dict[str, RootEntry | None] = {}

    def find(self, path: str) -> RootEntry | None:
        """The entry that a path leads to."""
        trail, names = [self._top], path.split("/")[::-1]
        for _ in range(_MAX_STEPS):
            if not names:
                return trail[-1]
            name = names.pop()
            if name == "..":
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                found = self._child(trail[-1], name)
                if found is None:
                    return None
                if not stat.S_ISLNK(found.status.st_mode):
                    trail.append(found)
                    continue
                with self._opened(found.layers[0], found.path) as link:
                    target = os.readlink("", dir_fd=link)
                names += target.split("/")[::-1]
                trail = trail[:1] if target.startswith("/") else trail
        return None

    def file(self, path: str) -> RootEntry | None:
        """The entry that a path leads to, if it is a regular file."""
        found = self.find(path)
        return found if found and stat.S_ISREG(found.status.st_mode) else None

    def names(self, path: str) -> list[str]:
        """What a directory may hold: `find` tells which of them an upper layer has removed."""
        names: set[str] = set()
        if found := self.find(path):
            for layer in found.layers:
                with (
                    suppress(OSError),
                    self._opened(layer, found.path, os.O_DIRECTORY) as directory,
                ):
                    names.update(os.listdir(directory))
        return sorted(names)

    @contextmanager
    def open(self, found: RootEntry) -> Iterator[BinaryIO]:
        """Open a regular file for reading."""
        with self._opened(found.layers[0], found.path) as handle:
            # Looked at before it is opened, since opening a device or a FIFO has effects.
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise FileNotFoundError(found.path)
            again = partial(os.open, f"/proc/self/fd/{handle}", os.O_RDONLY)
            with open(_as(self._readers[found.layers[0]], again), "rb") as file:
                yield file

    def read(self, path: str, limit: int) -> bytes | None:
        """A file's content: empty if there is no such file, None if too long or unreadable."""
        found = self.file(path)
        if found is None:
            return b""
        with suppress(OSError), self.open(found) as file:
            return file.read(found.status.st_size) if found.status.st_size <= limit else None
        return None

    def _child(self, directory: RootEntry, name: str) -> RootEntry | None:
        path = os.path.join(directory.path, name)
        if path not in self._known:
            self._known[path] = self._look_up(path, directory.layers)
        return self._known[path]

    def _look_up(self, path: str, layers: Sequence[str]) -> RootEntry | None:
        parts: list[tuple[str, os.stat_result]] = []
        for layer in layers:
            with suppress(OSError), self._opened(layer, path) as handle:
                status = os.fstat(handle)
                is_directory = stat.S_ISDIR(status.st_mode)
                is_whiteout = stat.S_ISCHR(status.st_mode) and not status.st_rdev
                if is_directory or not (parts or is_whiteout):
                    parts.append((layer, status))
                if not is_directory or self._is_opaque(handle, layer):
                    break
        return RootEntry(path, parts[0][1], [layer for layer, _ in parts]) if parts else None

    def _is_opaque(self, directory: int, layer: str) -> bool:
        if isinstance(self._readers[layer], Member):  # A rootfs is the lowest layer.
            return False
        with suppress(OSError):
            return os.getxattr(f"/proc/self/fd/{directory}", self._opaque) == b"y"
        return False

    def _opened(self, layer: str, path: str, flags: int = os.O_PATH) -> AbstractContextManager[int]:
        reader = self._readers[layer]

        def opening() -> int:
            open_top = open_plainly if isinstance(reader, Member) else os.open
            with held(open_top(layer, os.O_PATH | os.O_DIRECTORY)) as top:
                return open_in_root(top, path, flags | os.O_NOFOLLOW, links=False)

        return held(_as(reader, opening))


def _as(principal: Principal, opening: Callable[[], int]) -> int:
    return start_as(principal, opening).result() if isinstance(principal, Member) else opening()
