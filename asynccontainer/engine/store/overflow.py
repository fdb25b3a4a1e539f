"""Where a commit goes while the database cannot take it: a file whose room was taken earlier.

Without it, a container that was removed on a full disk would come back after a crash, and run.
The file's two halves are written in turn, so a torn write leaves the one before.
"""

import os
import struct
import zlib
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Literal

import msgspec

Table = Literal["containers", "isolators", "ledger"]
Rows = dict[tuple[Table, str], bytes | None]

_HALF = 1 << 18
_LENGTH = struct.Struct("<I")


class _Entry(msgspec.Struct):
    engine_id: str
    number: int
    rows: Rows


class Overflow:
    """The overflow file of one state directory."""

    def __init__(self, path: Path, engine_id: str) -> None:
        self._path = path
        self._engine_id = engine_id
        self._number = 0
        self.has_rows = False

    def read(self) -> Rows:
        """What the last engine could not commit."""
        entries = []
        for offset in (0, _HALF):
            with (
                suppress(OSError, struct.error, zlib.error, msgspec.MsgspecError),
                open(self._path, "rb") as file,
            ):
                file.seek(offset)
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                data = zlib.decompress(file.read(min(length, _HALF)))  # Checks its sum too.
                entries.append(msgspec.msgpack.decode(data, type=_Entry))
        if not entries:
            return {}
        last = max(entries, key=lambda entry: entry.number)
        rows = last.rows if last.engine_id == self._engine_id else {}
        self._number, self.has_rows = last.number, bool(rows)
        return rows

    def take_room(self) -> None:
        """Allocate the file's blocks, while the disk has them."""
        with suppress(OSError), self._open() as file:
            if os.fstat(file.fileno()).st_size < 2 * _HALF:
                os.posix_fallocate(file.fileno(), 0, 2 * _HALF)

    def write(self, rows: Rows) -> None:
        """Replace the earlier rows with these, if that can be done. It blocks."""
        number = self._number + 1
        data = zlib.compress(msgspec.msgpack.encode(_Entry(self._engine_id, number, rows)), 1)
        data = _LENGTH.pack(len(data)) + data
        with suppress(OSError), self._open() as file:
            offset = number % 2 * _HALF
            if len(data) <= _HALF and os.pwrite(file.fileno(), data, offset) == len(data):
                self.has_rows = True  # Until the disk has it, the earlier rows may come back.
                os.fdatasync(file.fileno())
                self._number, self.has_rows = number, bool(rows)

    def _open(self) -> FileIO:
        return FileIO(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "w")
