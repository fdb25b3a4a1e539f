"""The unpacked layers on disk.

Each has a directory, DIGEST.IDMAP.RANDOM, that never moves. It counts as a layer only while it has
a commit marker, which appears once its files are durable and goes before any of them does. One
without a marker is garbage, unless a pull is filling it or a container has pinned it.
"""

import logging
import os
from collections.abc import Collection, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread

from asynccontainer.auth.userns import id_map_key, remove_any_tree
from asynccontainer.images import disk
from asynccontainer.images.disk import COMMIT_MARKER, DRAFT_MARKER, ROOT
from asynccontainer.tasks import Task, Tasks

log = logging.getLogger("asynccontainer")


class StoredLayer(NamedTuple):
    """A committed layer's directory, and the bytes of its files."""

    directory: str
    size: int


class LayerStore:
    """The `layers` by `diff_id`. `pinned` is a live view of the directories that containers use."""

    def __init__(self, path: Path, pinned: Set[str], tasks: Tasks) -> None:
        self.path = path
        self._tasks = tasks
        self.layers: dict[str, StoredLayer] = {}
        # The size of each directory that was unpacked under another id map, as after `newgrp`.
        self.foreign: dict[str, int] = {}
        self._id_map = id_map_key()
        self._pinned = pinned
        self._drafts: set[str] = set()
        self._removals: dict[str, Task[None]] = {}
        # Removals have threads of their own, so that they never use up the containers'.
        self._threads = anyio.CapacityLimiter(4)

    def load(self) -> None:
        """Find the committed layers on disk."""
        for directory in self._directories():
            with suppress(OSError, ValueError):
                _, id_map, _ = directory.split(".")
                size = int((self.path / directory / COMMIT_MARKER).read_bytes())
                if id_map != self._id_map:
                    self.foreign[directory] = size
                elif (self.path / directory / ROOT).is_dir():
                    self.layers[diff_id_of(directory)] = StoredLayer(directory, size)

    def root(self, directory: str) -> str:
        """The path of a layer's files."""
        return f"{self.path}/{directory}/{ROOT}"

    def has_lost(self, directory: str) -> bool:
        """Whether a layer's files have gone. Storage that is out of reach does not count."""
        try:
            os.stat(self.root(directory))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def draft(self, diff_id: str) -> str:
        """The name of a directory to fill. It is safe from `sweep` until it is abandoned."""
        directory = f"{diff_id.replace(':', '-')}.{self._id_map}.{os.urandom(4).hex()}"
        self._drafts.add(directory)
        return directory

    def rename_draft(self, directory: str, diff_id: str) -> str:
        """Name a draft after its `diff_id`, which was unknown until it was filled."""
        renamed = self.draft(diff_id)
        try:
            os.rename(self.path / directory, self.path / renamed)
        except OSError:
            self.abandon(renamed)
            raise
        self.abandon(directory)
        return renamed

    def abandon(self, directory: str) -> None:
        """Leave a draft to `sweep`."""
        self._drafts.discard(directory)

    def commit(self, diff_id: str, directory: str, size: int) -> None:
        """Turn a draft, whose files are durable, into a layer."""
        if diff_id in self.layers:  # Another user's pull was quicker.
            self.abandon(directory)
            self.sweep()
            return
        os.rename(self.path / directory / DRAFT_MARKER, self.path / directory / COMMIT_MARKER)
        self.layers[diff_id] = StoredLayer(directory, size)
        self._drafts.discard(directory)

    def sync_commits(self, directories: Collection[str]) -> None:
        """Make the commit markers durable. It blocks."""
        for directory in directories:
            disk.sync_directory(self.path / directory)

    def drop(self, diff_ids: Collection[str]) -> int:
        """Leave those of the layers that are not pinned to `sweep`, and give their size."""
        layers = {each: self.layers[each] for each in diff_ids if each in self.layers}
        unused = [each for each, layer in layers.items() if layer.directory not in self._pinned]
        return sum(self.layers.pop(each).size for each in unused)

    def drop_foreign(self) -> int:
        """Like `drop`, for all the layers of other id maps."""
        unused = [directory for directory in self.foreign if directory not in self._pinned]
        return sum(map(self.foreign.pop, unused))

    def sweep(self) -> list[Task[None]]:
        """Start removing the garbage, and give every removal that is under way."""
        kept = {*(layer.directory for layer in self.layers.values()), *self._drafts, *self._pinned}
        kept.update(self.foreign)
        for directory in self._directories():
            is_ours = directory.count(".") == 2
            if is_ours and directory not in kept and directory not in self._removals:
                self._removals[directory] = self._tasks.background(self._remove(directory))
        return list(self._removals.values())

    def _directories(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    async def _remove(self, directory: str) -> None:
        try:
            await anyio.to_thread.run_sync(
                _remove_layer, self.path / directory, abandon_on_cancel=True, limiter=self._threads
            )
        except OSError as error:
            log.warning("cannot remove %s: %s", self.path / directory, error)
        finally:
            del self._removals[directory]


def diff_id_of(directory: str) -> str:
    """The `diff_id` in the name of a layer's directory."""
    return directory.partition(".")[0].replace("-", ":")


def _remove_layer(path: Path) -> None:
    # Only unlinks, which a full disk allows.
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path / COMMIT_MARKER)
        disk.sync_directory(path)
    remove_any_tree(path)
