"""The unpacked layers on disk.

Each has a folder, DIGEST.IDMAP.RANDOM, that never moves. It counts as a layer only while it has a
seal, which appears once its files are durable and goes before any of them does. A folder without
one is garbage, unless a pull is filling it or a container has it.
"""

import asyncio
import logging
import os
from collections.abc import Collection, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread

from asynccontainer.auth.userns import id_map_key, remove_any_tree
from asynccontainer.images import disk
from asynccontainer.images.disk import DRAFT_SEAL, ROOT, SEAL

log = logging.getLogger("asynccontainer")


class StoredLayer(NamedTuple):
    folder: str
    size: int


class LayerStore:
    """`layers` is by `diff_id`. `pinned` is a live view of the folders that containers have."""

    def __init__(self, path: Path, pinned: Set[str]) -> None:
        self.path = path
        self.layers: dict[str, StoredLayer] = {}
        # Folders and sizes under another id map, which `newgrp` is enough to bring about.
        self.foreign: dict[str, int] = {}
        self._id_map = id_map_key()
        self._pinned = pinned
        self._drafts: set[str] = set()
        self._removals: dict[str, asyncio.Task[None]] = {}
        # Their own, so that a hundred removals leave the containers their threads.
        self._threads = anyio.CapacityLimiter(4)

    def load(self) -> None:
        for folder in self._folders():
            with suppress(OSError, ValueError):
                digest, id_map, _ = folder.split(".")
                size = int((self.path / folder / SEAL).read_bytes())
                if id_map != self._id_map:
                    self.foreign[folder] = size
                elif (self.path / folder / ROOT).is_dir():
                    self.layers[digest.replace("-", ":")] = StoredLayer(folder, size)

    def root(self, folder: str) -> str:
        return f"{self.path}/{folder}/{ROOT}"

    def has_lost(self, folder: str) -> bool:
        """Whether a layer's files have gone. Storage that is out of reach does not count."""
        try:
            os.stat(self.root(folder))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def draft(self, diff_id: str) -> str:
        """The name of a folder to fill. It is safe from `sweep` until it is abandoned."""
        folder = f"{diff_id.replace(':', '-')}.{self._id_map}.{os.urandom(4).hex()}"
        self._drafts.add(folder)
        return folder

    def abandon(self, folder: str) -> None:
        self._drafts.discard(folder)

    def seal(self, diff_id: str, folder: str, size: int) -> None:
        if diff_id in self.layers:  # Another user's pull was quicker.
            self.abandon(folder)
            self.sweep()
            return
        os.rename(self.path / folder / DRAFT_SEAL, self.path / folder / SEAL)
        self.layers[diff_id] = StoredLayer(folder, size)
        self._drafts.discard(folder)

    def sync_seals(self, folders: Collection[str]) -> None:
        """It blocks."""
        for folder in folders:
            disk.sync_folder(self.path / folder)

    def drop(self, diff_ids: Collection[str]) -> int:
        """Leave those that no container has to `sweep`, and give their size."""
        layers = {each: self.layers[each] for each in diff_ids if each in self.layers}
        unused = [each for each, layer in layers.items() if layer.folder not in self._pinned]
        return sum(self.layers.pop(each).size for each in unused)

    def drop_foreign(self) -> int:
        unused = [folder for folder in self.foreign if folder not in self._pinned]
        return sum(map(self.foreign.pop, unused))

    def sweep(self) -> list[asyncio.Task[None]]:
        """Start removing the garbage, and give every removal that is under way."""
        kept = {*(layer.folder for layer in self.layers.values()), *self._drafts, *self._pinned}
        kept.update(self.foreign)
        for folder in self._folders():
            is_ours = folder.count(".") == 2
            if is_ours and folder not in kept and folder not in self._removals:
                self._removals[folder] = asyncio.create_task(self._remove(folder))
        return list(self._removals.values())

    async def close(self) -> None:
        """The next engine sweeps up what is left."""
        if removals := list(self._removals.values()):
            for removal in removals:
                removal.cancel()
            await asyncio.wait(removals)

    def _folders(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    async def _remove(self, folder: str) -> None:
        try:
            await anyio.to_thread.run_sync(
                _remove_layer, self.path / folder, abandon_on_cancel=True, limiter=self._threads
            )
        except OSError as error:
            log.warning("cannot remove %s: %s", self.path / folder, error)
        finally:
            del self._removals[folder]


def _remove_layer(path: Path) -> None:
    # Only unlinks, which a full disk allows.
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path / SEAL)
        disk.sync_folder(path)
    remove_any_tree(path)
