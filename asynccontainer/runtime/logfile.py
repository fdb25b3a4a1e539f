"""A container's output on disk: records, each with stream, time, offset and bytes.

Offsets only grow. The head of the file is written once. The rest is a ring, where each record
overwrites the oldest once the file has reached its capacity.
"""

import errno
import os
import resource
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from asynccontainer.linux.descriptors import preallocate

STDOUT, STDERR = 1, 2
MAX_DATA = 1 << 18
LEAST_CAPACITY = 4 << 20
# What a new pipe takes.
PIPE_SIZE = 16 * resource.getpagesize()

# Mark, stream, length, Unix time in nanoseconds, and the record's own offset. The mark and the
# offset let a reader find the next whole record after damage, or where the ring has wrapped.
_HEADER = struct.Struct("<3sBIQQ")
_MARK = b"\xacLG"
LARGEST = _HEADER.size + MAX_DATA
# Before the records: the capacity, and the end twice, by which a torn read shows.
_FRONT = struct.Struct("<3Q")
# A bit of the stored capacity. A log without it is all ring, as release 0.1.0 writes it.
_HAS_HEAD = 1 << 63
_HEAD_DIVISOR = 8
_TORN_READS = 100
# Room on the disk is taken in multiples of this.
_STEP = 4 * PIPE_SIZE
_MEMBERS_MARGIN = 64 << 20


class LogRecord(NamedTuple):
    """One piece of output, and the offset that follows it."""

    stream: int
    data: bytes
    time_ns: int
    end: int

    @property
    def start(self) -> int:
        """The record's own offset."""
        return self.end - len(self.data) - _HEADER.size


class Extent(NamedTuple):
    """The shape of a log. It has the offsets below `head`, and those from `resumes` to `end`."""

    capacity: int
    head: int
    end: int

    @property
    def ring(self) -> int:
        """The size of the part that is overwritten."""
        return self.capacity - self.head

    @property
    def resumes(self) -> int:
        """The ring's first offset that is safe from the record now being written."""
        return max(self.head, self.end + LARGEST - self.ring)

    def locate(self, offset: int) -> tuple[int, int]:
        """An offset's position in the file, and how many bytes follow it before the ring wraps."""
        at = offset if offset < self.head else self.head + (offset - self.head) % self.ring
        return _FRONT.size + at, self.capacity - at


def read_extent(file: int) -> Extent:
    """The shape of the log in a file. It is empty if the front is missing or damaged."""
    for _ in range(_TORN_READS):
        front = os.pread(file, _FRONT.size, 0).ljust(_FRONT.size, b"\0")
        stored, end, again = _FRONT.unpack(front)
        if end == again:
            capacity = stored & ~_HAS_HEAD
            head = capacity // _HEAD_DIVISOR if stored & _HAS_HEAD else 0
            if capacity - head > LARGEST and end < 1 << 62:
                return Extent(capacity, head, end)
            break
    return Extent(LARGEST, 0, 0)


def reserve(file: int) -> None:
    """Take the room that a container needs to start printing, and to end on a full disk."""
    preallocate(file, os.fstat(file).st_size, _STEP)


def _within_reach(file: int, capacity: int) -> int:
    """A log that could never wrap would have its container wait for room for ever."""
    if (most := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) >= LEAST_CAPACITY:
        capacity = min(capacity, most - _FRONT.size)
    with suppress(OSError):
        if (disk := os.fstatvfs(file)).f_blocks:
            half = disk.f_bavail * disk.f_frsize // 2
            capacity = min(capacity, max(LEAST_CAPACITY, half - half % (1 << 20)))
    return capacity


class LogWriter:
    """Appends to a log, from where an earlier attempt's output ends."""

    def __init__(self, file: int, capacity: int) -> None:
        self.file = file
        # A member's log leaves part of the file system to root and the engine.
        self.is_members = False
        found = read_extent(file)
        capacity = found.capacity if found.end else _within_reach(file, capacity)
        # Until a ring has wrapped, its records lie where they would in a log with a head.
        has_head = found.head or found.end + LARGEST <= capacity
        self.shape = Extent(capacity, capacity // _HEAD_DIVISOR if has_head else 0, 0)
        self.size = found.end
        self._stored_capacity = capacity | (_HAS_HEAD if has_head else 0)
        self._allocated = self.file_size

    @property
    def file_size(self) -> int:
        """The file's size, without the room that is set aside."""
        return self.size and _FRONT.size + min(self.size, self.shape.capacity)

    def make_room(self, length: int) -> None:
        """Have the file system set room aside for that much more output. OSError if it has none."""
        wanted = min(self.size + length + PIPE_SIZE // 16, self.shape.capacity) + _FRONT.size
        if wanted > self._allocated:
            wanted += -wanted % _STEP
            more = wanted - self._allocated
            if self.is_members and (disk := os.fstatvfs(self.file)).f_blocks:
                margin = min(_MEMBERS_MARGIN, disk.f_blocks * disk.f_frsize // 20)
                if disk.f_bavail * disk.f_frsize < more + margin:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            preallocate(self.file, self._allocated, more)
            self._allocated = wanted

    def give_back_room(self) -> None:
        """Free the room that was set aside and not used."""
        with suppress(OSError):
            os.ftruncate(self.file, os.fstat(self.file).st_size)

    def append(self, stream: int, data: bytes, time_ns: int | None = None) -> None:
        """Add a record. After an OSError the log is as it was, so it can be added again."""
        moment = time.time_ns() if time_ns is None else time_ns
        rest = memoryview(_HEADER.pack(_MARK, stream, len(data), moment, self.size) + data)
        end = self.size
        while rest:
            position, room = self.shape.locate(end)
            written = os.pwrite(self.file, rest[:room], position)
            rest, end = rest[written:], end + written
        os.pwrite(self.file, _FRONT.pack(self._stored_capacity, end, end), 0)
        self.size = end


def read_records(file: int, offset: int) -> tuple[list[LogRecord], int]:
    """Some whole records from `offset` on, and where to go on: `offset` if there are none."""
    while True:
        extent = read_extent(file)
        end = extent.end
        if offset >= extent.head:
            offset = max(offset, extent.resumes)
        elif extent.resumes > extent.head:
            end = extent.head
        length = min(end - offset, 2 * LARGEST)
        if length <= 0:
            return [], offset
        position, room = extent.locate(offset)
        block = os.pread(file, min(length, room), position)
        if len(block) == room < length:
            block += os.pread(file, length - room, extent.locate(offset + room)[0])
        # The writer may have overtaken us meanwhile.
        now = read_extent(file)
        if offset + length <= now.head or now.resumes <= max(offset, now.head):
            break
    if records := list(_parse(block, offset)):
        return records, records[-1].end
    # Damage, or the record that the head's end cuts. A full block's last may be whole in the next.
    return [], offset + (LARGEST if offset + length < end else length)


def _parse(block: bytes, offset: int) -> Iterator[LogRecord]:
    at = 0
    while 0 <= (at := block.find(_MARK, at)) <= len(block) - _HEADER.size:
        _, stream, length, time_ns, own_offset = _HEADER.unpack_from(block, at)
        if own_offset != offset + at or length > MAX_DATA:
            at += 1
            continue
        start = at + _HEADER.size
        at = start + length
        if at > len(block):
            return
        yield LogRecord(stream, block[start:at], time_ns, offset + at)
