"""Bytes in pieces: passed between threads, and read as a file."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator

# Large enough to make handing over cheap, and small enough to stay in the processor's cache.
PIECE = 512 << 10
_DEPTH = 4


class Abandoned(Exception):
    """The thread at the pipe's other end failed."""


class Pipe:
    """A short queue of pieces from one thread to another, which either end can abandon."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._abandoned = False

    def put(self, piece: bytes) -> None:
        """Add a piece, once there is room."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._pieces) < _DEPTH or self._abandoned)
            if self._abandoned:
                raise Abandoned
            self._pieces.append(piece)
            self._changed.notify()

    def end(self) -> None:
        """Say that no more pieces will come."""
        with self._changed:
            self._ended = True
            self._changed.notify()

    def abandon(self) -> None:
        """Make both ends raise `Abandoned`."""
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._ended or self._abandoned)
                if self._abandoned:
                    raise Abandoned
                if not self._pieces:
                    return
                piece = self._pieces.popleft()
                self._changed.notify()
            yield piece


def gathered(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with small chunks joined."""
    held: list[bytes] = []
    size = 0
    for chunk in filter(None, chunks):
        held.append(chunk)
        size += len(chunk)
        if size >= PIECE // 2:
            yield b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)


class Cursor:
    """A reader across pieces. Fewer bytes than were asked for mean the end."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._piece = b""
        self._at = 0

    def read(self, size: int) -> bytes:
        """The next bytes."""
        start, end = self._at, self._at + size
        if end > len(self._piece):
            return b"".join(self.views(size))
        self._at = end
        return self._piece[start:end]

    def views(self, size: int) -> Iterator[memoryview]:
        """The next bytes, uncopied."""
        while size:
            if self._at == len(self._piece):
                piece = next(self._pieces, None)
                if piece is None:
                    return
                self._piece, self._at = piece, 0
            view = memoryview(self._piece)[self._at : self._at + size]
            self._at += len(view)
            size -= len(view)
            yield view
