"""A layer's recipe: all of its tar stream except the files' data, which the unpacked layer has.

With it, a layer becomes the same tar again, byte for byte. So its `diff_id` stays true, and what
unpacking leaves out, such as devices and owners without an id here, is not lost.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from isal import igzip, isal_zlib

from asynccontainer.images.layers.streams import PIECE, Cursor
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_in_root

# The file is the tar's size, and then a gzip stream of steps. A step is some literal bytes, and
# then an extent of the file at a path: the two lengths, the extent's offset and its length.
_SIZE = struct.Struct("<Q")
_STEP = struct.Struct("<IIQQ")
_GZIP_WINDOW = 31
_ZEROS = bytes(PIECE)

# Gives the bytes of a file's extent, from its path, offset and length.
ReadExtent = Callable[[bytes, int, int], Iterator[bytes]]


class Recorder(Cursor):
    """A cursor that writes the recipe of what is read through it."""

    def __init__(self, pieces: Iterable[bytes], file: IO[bytes]) -> None:
        super().__init__(pieces)
        self._file = file
        self._compressor = isal_zlib.compressobj(1, wbits=_GZIP_WINDOW)
        self._literal = bytearray()
        self._steps = bytearray()
        self._size = 0
        # How many of the next bytes go to a file of the layer.
        self._in_file = 0
        # False once the unpacked layer lacks data that the recipe refers to.
        self.is_usable = True
        file.write(_SIZE.pack(0))

    def read(self, size: int) -> bytes:
        if self._at + size > len(self._piece):
            return b"".join(self.views(size))
        data = super().read(size)
        self._add(data)
        return data

    def views(self, size: int) -> Iterator[memoryview]:
        for view in super().views(size):
            if self._in_file:
                self._in_file -= len(view)
            else:
                self._add(view)
            yield view

    def note_extent(self, path: bytes, offset: int, length: int) -> None:
        """Say that the next bytes are written to this part of a file."""
        if length:
            self._in_file = length
            self._end_step(path, offset, length)

    def finish(self) -> None:
        """Record the rest of the stream, and complete the file."""
        while self.read(PIECE):
            pass
        self._end_step(b"", 0, 0)
        self._file.write(self._compressor.compress(self._steps) + self._compressor.flush())
        self._file.seek(0)
        self._file.write(_SIZE.pack(self._size))

    def _add(self, data: bytes | memoryview) -> None:
        self._literal += data
        if len(self._literal) >= PIECE:
            self._end_step(b"", 0, 0)

    def _end_step(self, path: bytes, offset: int, length: int) -> None:
        self._steps += _STEP.pack(len(self._literal), len(path), offset, length)
        self._steps += self._literal + path
        self._size += len(self._literal) + length
        self._literal.clear()
        if len(self._steps) >= PIECE:
            self._file.write(self._compressor.compress(self._steps))
            self._steps.clear()


def tar_size(recipe: Path) -> int | None:
    """The size of the tar that a recipe makes, or None if there is no such recipe."""
    with suppress(FileNotFoundError, struct.error), recipe.open("rb") as file:
        return int(_SIZE.unpack(file.read(_SIZE.size))[0])
    return None


def replay(recipe: Path, root: Path) -> Iterator[bytes]:
    """The tar that was unpacked into `root`. The caller checks its digest."""

    def read_extent(path: bytes, offset: int, length: int) -> Iterator[bytes]:
        with held(open_in_root(top, os.fsdecode(path), os.O_RDONLY | os.O_NONBLOCK)) as file:
            for done in range(0, length, PIECE):
                yield os.pread(file, min(PIECE, length - done), offset + done)

    with held(os.open(root, os.O_PATH | os.O_DIRECTORY)) as top:
        yield from _follow(recipe, read_extent)


def replay_headers(recipe: Path) -> Iterator[bytes]:
    """The tar with zeros for its files' data, which is quick."""
    return _follow(recipe, lambda _path, _offset, length: zeros(length))


def zeros(length: int) -> Iterator[bytes]:
    """That many zero bytes, in pieces."""
    return (_ZEROS[: length - done] for done in range(0, length, PIECE))


def _follow(recipe: Path, read_extent: ReadExtent) -> Iterator[bytes]:
    with recipe.open("rb") as file:
        file.seek(_SIZE.size)
        with igzip.open(file) as steps:  # type: ignore[no-untyped-call]
            while step := steps.read(_STEP.size):
                literal, path, offset, length = _STEP.unpack(step)
                yield steps.read(literal)
                if length:
                    yield from read_extent(steps.read(path), offset, length)
