"""The events: JSON lines in a few files of bounded size, each named after its first number.

A write is not synced. It outlives the engine's death, and costs a launch no commit. Listeners
read the files at their own pace, so nothing is queued for them. Room on the disk is taken ahead,
and events that find none even so wait in memory.
"""

import asyncio
import os
import time
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from pathlib import Path

import anyio.lowlevel
import msgspec

from asynccontainer.auth.principal import Member, Principal
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import Error
from asynccontainer.linux.descriptors import preallocate
from asynccontainer.linux.process import boot_id
from asynccontainer.status import Event, Health, State, timestamp
from asynccontainer.tasks import Notifier, log

_FILE_BYTES, _FILES = 1 << 20, 16
_READ_BYTES = 1 << 15
# Taken ahead of the last event. A file grows into it while there is no room for the next file.
_RESERVE_BYTES = 1 << 18
_LONGEST_FILE = _FILE_BYTES + _RESERVE_BYTES
# About as many as the files hold.
_MOST_UNWRITTEN = 80_000
_RETRY_SECONDS = 1
# Even spelled in escapes, it leaves a line far shorter than one read.
_MESSAGE_LENGTH = 1000
# More events than a power cut can lose, so that no number that a listener saw is given again.
_REBOOT_GAP = 1_000_000
# Recovery takes a container through these again, however far it had come.
_REPLAYED = (State.RUNNING, State.DESTROYING, State.TERMINATED)

_decoder = msgspec.json.Decoder(Event)


class Journal:
    """An engine's events, which it writes and its listeners read."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._firsts: list[int] = []
        # The newest file, and the length of its whole lines.
        self._file: int | None = None
        self._size = 0
        self._last = 0
        self._grown = Notifier()
        # The number and the line of each event that is yet to be written.
        self._unwritten: deque[tuple[int, bytes]] = deque(maxlen=_MOST_UNWRITTEN)
        self._retry: asyncio.TimerHandle | None = None
        self._reserved = 0
        self._is_closed = False

    def open(self) -> dict[str, Event]:
        """Read the files, and give the last event of each container that had one lately."""
        with suppress(OSError):
            self._firsts = sorted(
                int(name) for name in os.listdir(self._directory) if name.isdecimal()
            )
        latest = {}
        for first in self._firsts[-2:]:
            lines = self._lines(first, 0, _LONGEST_FILE)
            self._size, self._last = len(lines), first - 1
            for event in _parse(lines):
                latest[event.id], self._last = event, event.number
        if self._firsts and self._last_boot() != boot_id():
            self._last += _REBOOT_GAP
        return latest

    def resume(self, container: ManagedContainer, last: Event | None) -> None:
        """Tell an end or a health that was committed, if the last engine died before it could."""
        if last:
            container.last_event = last.restarts + last.preemptions, last.state
            if container.record.outcome:
                self.note(container)
            elif (
                last.health and (health := container.record.health) and health.status != last.health
            ):
                self._write(container, last.state, health.status)
        elif container.state is State.ISOLATING:  # Its events are old, so it has long been running.
            container.last_event = container.record.attempt_number, State.RUNNING

    def note(self, container: ManagedContainer) -> None:
        """Write the event for the container's present state, unless it has been written before."""
        record, state = container.record, container.state
        if state in _REPLAYED and any(
            container.last_event == (record.attempt_number, later)
            for later in _REPLAYED[_REPLAYED.index(state) :]
        ):
            return
        if state is State.PAUSED and container.last_event == (record.attempt_number, state):
            return
        container.last_event = record.attempt_number, state
        self._write(container, state, container.health)

    def note_health(self, container: ManagedContainer) -> None:
        """Write the event for a change of its health."""
        self._write(container, container.state, container.health)

    def _write(self, container: ManagedContainer, state: State, health: Health | None) -> None:
        record = container.record
        has_attempt_ended = record.restart_at or (record.leaves_by and not record.mark)
        outcome = record.outcome or (record.previous if has_attempt_ended else None)
        self._last += 1
        event = Event(
            number=self._last,
            time=timestamp(time.time()),
            id=record.id,
            name=record.name,
            state=state,
            restarts=record.restarts,
            preemptions=record.preemptions,
            health=health,
            reason=outcome.reason if outcome else None,
            exit_code=outcome.exit_code if outcome else None,
            message=outcome.message[:_MESSAGE_LENGTH] if outcome and outcome.message else None,
        )
        owner = {"uid": record.member.uid} if record.member else {}
        try:
            line = msgspec.json.encode(vars(event) | owner)
        except UnicodeError:  # A message may name a path that is not UTF-8.
            message = (event.message or "").encode(errors="backslashreplace").decode()
            line = msgspec.json.encode(vars(event) | {"message": message} | owner)
        self._unwritten.append((event.number, line + b"\n"))
        self._flush()

    def last_before(self, moment: str | None) -> int:
        """The number from which to read what has happened since that timestamp, or from now on."""
        number = self._last
        for first in reversed(self._firsts if moment else ()):
            for line in reversed(self._lines(first, 0, _LONGEST_FILE).splitlines()):
                for event in _parse(line):
                    if moment and event.time < moment:
                        return number
                    number = event.number - 1
        return number

    async def read(
        self, after: int, follow: bool, principal: Principal
    ) -> AsyncGenerator[Event, None]:
        """The events after that number, of the containers that are open to the principal."""
        if after > self._last:
            raise Error(
                f"there is no event {after}: the last of this state directory is {self._last}"
            )
        ending = b',"uid":%d}' % principal.uid if isinstance(principal, Member) else b""
        end, first, offset = self._last, 0, 0
        while follow or after < end:
            if self._is_closed:
                raise Error("the engine has been closed")
            if self._firsts and first not in self._firsts:
                first, offset = self._file_after(after), 0
            if lines := self._lines(first, offset, _READ_BYTES):
                offset += len(lines)
                for line in lines.splitlines():
                    for event in _parse(line):
                        if event.number > after:
                            after = event.number
                            if line.endswith(ending):
                                yield event
                await anyio.lowlevel.checkpoint()
            elif self._firsts and first != self._firsts[-1]:
                first, offset = self._firsts[self._firsts.index(first) + 1], 0
            elif follow:
                await self._grown.next()
            else:
                return

    def close(self) -> None:
        """Write what can be written, and end the listeners."""
        self._is_closed = True
        self._flush()
        self._close_file()
        self._grown.fire()

    def _file_after(self, number: int) -> int:
        oldest = self._firsts[0]
        if 0 < number < oldest - 1:
            raise Error(
                f"the events after {number} are no longer kept: the oldest is {oldest}\n"
                "Read on after 0 to get all that are, and list the containers to catch up."
            )
        return self._firsts[max(0, bisect_right(self._firsts, number + 1) - 1)]

    def _lines(self, first: int, offset: int, most: int) -> bytes:
        """No descriptor is kept, or a stalled listener would hold a removed file's space."""
        try:
            with open(self._directory / str(first), "rb", buffering=0) as file:
                block = os.pread(file.fileno(), most, offset)
        except OSError:
            return b""
        end = block.rfind(b"\n") + 1
        is_damaged = not end and len(block) == most
        return block if is_damaged else block[:end]

    def _flush(self) -> None:
        retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
        try:
            while self._unwritten:
                self._append(*self._unwritten[0])
                self._unwritten.popleft()
                self._grown.fire()
        except OSError as error:
            if not retry:
                log.warning(
                    "events wait, as they cannot be written to %s: %s", self._directory, error
                )
            if not self._is_closed:
                self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._flush)

    def _append(self, number: int, line: bytes) -> None:
        if not self._firsts or self._size + len(line) > _FILE_BYTES:
            try:
                self._begin_file(number)
            except OSError:
                if not self._firsts or self._size + len(line) > _LONGEST_FILE:
                    raise
        if self._file is None:
            self._file = self._open_file(self._firsts[-1])
            if os.fstat(self._file).st_size != self._size:  # Truncating gives up the reserve.
                os.ftruncate(self._file, self._size)
        if self._reserved - self._size < _RESERVE_BYTES // 2:
            with suppress(OSError):
                preallocate(self._file, self._size, _RESERVE_BYTES)
                self._reserved = self._size + _RESERVE_BYTES
        if os.pwrite(self._file, line, self._size) < len(line):
            raise OSError("the disk is full")
        self._size += len(line)

    def _begin_file(self, first: int) -> None:
        file = self._open_file(first)
        try:
            preallocate(file, 0, _RESERVE_BYTES)
        except OSError:
            os.close(file)
            (self._directory / str(first)).unlink()
            raise
        if self._file is not None:
            with suppress(OSError):
                os.ftruncate(self._file, self._size)
        self._close_file()
        self._firsts.append(first)
        self._file, self._size, self._reserved = file, 0, _RESERVE_BYTES
        while len(self._firsts) > _FILES:
            with suppress(OSError):
                (self._directory / str(self._firsts.pop(0))).unlink()

    def _open_file(self, first: int) -> int:
        self._directory.mkdir(0o700, exist_ok=True)
        if self._last_boot() != boot_id():
            (self._directory / "boot").write_text(boot_id())
        return os.open(
            self._directory / str(first), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600
        )

    def _last_boot(self) -> str | None:
        try:
            return (self._directory / "boot").read_text(errors="replace")
        except OSError:
            return None

    def _close_file(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _parse(lines: bytes) -> Iterator[Event]:
    for line in lines.splitlines():
        try:
            event = _decoder.decode(line)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            continue  # Torn by a power cut.
        yield event
