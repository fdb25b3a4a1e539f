"""Keeping a pull or a fetch that has filled the disk from filling it again to no purpose."""

import os
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio

from asynccontainer.errors import _NoRoomError


class _Free(NamedTuple):
    size: int
    inodes: int


# The engine's own files come and go by less than this.
_NOISE = _Free(1 << 20, 64)


@dataclass
class _Shortage:
    message: str = ""
    # What proved too little. None until an attempt has had the disk to itself.
    free: _Free | None = None


class Room:
    """The downloads that met a full disk. They retry one at a time, once there is more room."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Shortage] = {}
        self._by_content: WeakValueDictionary[Hashable, _Shortage] = WeakValueDictionary()
        # For each attempt under way, whether another has run beside it.
        self._is_crowded: dict[str, bool] = {}
        self._retrying = anyio.Lock()

    def forget(self, id: str) -> None:
        self._by_id.pop(id, None)

    @asynccontextmanager
    async def attempt(self, id: str, content: Hashable, place: Path) -> AsyncIterator[None]:
        """The block writes `content` beneath `place`, and removes it if it fails."""
        shortage = self._by_id.get(id)
        async with self._retrying if shortage else nullcontext():
            before = _free(place)
            if shortage and shortage.free and not _has_grown(shortage.free, before):
                raise _NoRoomError(shortage.message)
            self._is_crowded = dict.fromkeys([*self._is_crowded, id], bool(self._is_crowded))
            try:
                yield
            except _NoRoomError as error:
                shortage = self._by_id[id] = self._by_content.setdefault(content, _Shortage())
                shortage.message = str(error)
                if not self._is_crowded[id]:
                    shortage.free = _Free(*map(min, before, _free(place)))
                raise
            else:
                self.forget(id)
                if shortage := self._by_content.get(content):
                    shortage.free = None
            finally:
                del self._is_crowded[id]


def _free(place: Path) -> _Free:
    usage = os.statvfs(place if place.exists() else place.parent)
    return _Free(usage.f_bavail * usage.f_frsize, usage.f_favail)


def _has_grown(then: _Free, now: _Free) -> bool:
    return any(new > old + noise for old, new, noise in zip(then, now, _NOISE, strict=True))
