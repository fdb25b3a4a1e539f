"""The supervisor's end of the container's standard streams.

Output is never dropped to let a container run on. While a reader is a whole log behind, or the
disk has no room, the pipes are not read, so that the container's writes block.
"""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from asynccontainer.linux import terminals
from asynccontainer.linux.process import Identity, open_process
from asynccontainer.runtime import protocol
from asynccontainer.runtime.logfile import LARGEST, MAX_DATA, PIPE_SIZE, STDERR, STDOUT, LogWriter
from asynccontainer.runtime.loop import Loop

# Kept free ahead of a reader's place, for what is left in two pipes when the container ends.
_MARGIN = 3 << 20
# How long output is held for a reader whose process cannot be watched.
_HOLD_SECONDS = 10
_RETRY_SECONDS = 0.25
# More than Docker has under way between a container and its client.
_MOST_READ_AHEAD = 16 << 20


class Streams:
    """Copies a container's output to its log, and hands out its input.

    `on_change` is called when the log has grown, and when `write_error` has changed.
    """

    def __init__(self, loop: Loop, log: LogWriter, on_change: Callable[[], None]) -> None:
        # The errno for which output is waiting, or 0.
        self.write_error = 0
        self._loop = loop
        self._log = log
        self._on_change = on_change
        self._sources: dict[int, int] = {}
        self._pipe_size = PIPE_SIZE
        self._input: int | None = None
        self._is_terminal = False
        self._is_paused = False
        # What has been read and is not in the log yet: stream, data and time.
        self._unwritten: list[tuple[int, bytes, int]] = []
        self._unwritten_size = 0
        self._dropped = 0
        self._reads_ahead = False
        self._may_wait = True
        self._held: int | None = None
        self._lingers = False
        # The readers' offsets and processes, furthest behind first, and a pidfd of the first.
        self._readers: list[tuple[int, Identity]] = []
        self._watched: tuple[Identity, int] | None = None

    @property
    def missing(self) -> int:
        """The bytes that were read from the container, and that the log lacks."""
        return self._dropped + self._unwritten_size

    @property
    def is_flushed(self) -> bool:
        """Whether nothing that was read is waiting for the log."""
        return not self._unwritten

    def open_pipes(self, with_input: bool, with_outputs: bool) -> dict[int, int]:
        """Open the standard streams, and give the container's ends by their numbers there."""
        theirs = {}
        if with_input:
            theirs[0], self._input = os.pipe()
        for stream in (STDOUT, STDERR) if with_outputs else ():
            ours, theirs[stream] = os.pipe()
            self._add(ours, stream)
        return theirs

    def take_outputs(self, pipes: Iterable[int]) -> None:
        """Read output and error from these pipes, which init has made."""
        for stream, pipe in zip((STDOUT, STDERR), pipes, strict=False):
            self._add(pipe, stream)

    def take_terminal(self, master: int) -> None:
        """Use a terminal's master for input and output."""
        # With a slave left open, the master never reports a hang-up.
        terminals.open_slave(master)
        self._input, self._is_terminal = master, True
        self._add(master, STDOUT)

    def hand_out_input(self, client: socket.socket, once: bool) -> None:
        """Send the client the container's input. With `once`, the client's is the last copy."""
        if self._input is None:
            protocol.send(client, "failed", text="its standard input is closed", exec_error=None)
        elif protocol.send(client, "input", [self._input]) and once and not self._is_terminal:
            os.close(self._input)
            self._input = None

    def hold(self, message: Mapping[str, Any]) -> None:
        """Keep unread output: from the offset `held`, and from each live reader's own offset."""
        self._readers = [(offset, Identity(*rest)) for offset, *rest in message.get("readers", ())]
        self._held, self._lingers = message["held"], message.get("lingers", True)
        self._loop.cancel(self._drop_hold)
        if message["firm"]:
            self._adjust()
        else:
            self.expire_hold()

    def expire_hold(self) -> None:
        """Drop `held`, which no engine renews: at once, or after a while if it `lingers`."""
        if self._held is not None and self._lingers:
            self._loop.later(_HOLD_SECONDS, self._drop_hold)
        else:
            self._held = None
        self._adjust()

    def read_ahead(self) -> None:
        """From now on, take output into memory while the log cannot take it."""
        self._reads_ahead = True
        self._adjust()

    def stop_waiting(self) -> None:
        """Never block the container again, even if a reader misses output or the disk is full."""
        self._may_wait = False
        self._adjust()

    def drain(self) -> None:
        """Read what the ended container left, and no more: an external process may have a pipe."""
        for source in list(self._sources):
            left = 1 << 20 if self._is_terminal else fcntl.fcntl(source, fcntl.F_GETPIPE_SZ)
            with suppress(BlockingIOError):
                while left > 0 and (length := self._read(source)):
                    left -= length
            self._loop.forget(source)
        self._sources.clear()
        self._adjust()

    def _drop_hold(self) -> None:
        self._held = None
        self._adjust()

    def _add(self, source: int, stream: int) -> None:
        os.set_blocking(source, False)
        self._sources[source] = stream
        if not self._is_paused:
            self._loop.on(source, partial(self._copy, source))

    def _copy(self, source: int) -> None:
        if self._read(source) == PIPE_SIZE < MAX_DATA:
            with suppress(OSError):  # It prints in bulk, so larger pieces pay.
                self._log.make_room(3 * MAX_DATA)
                self._pipe_size = MAX_DATA
                if fcntl.fcntl(source, fcntl.F_GETPIPE_SZ) < MAX_DATA:
                    fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, MAX_DATA)
        self._adjust()

    def _read(self, source: int) -> int:
        if self._is_terminal:  # Its clients share the master, and with it this flag.
            os.set_blocking(source, False)
        try:
            data = os.read(source, MAX_DATA)
        except BlockingIOError:
            raise
        except OSError:  # A terminal that was hung up.
            data = b""
        if data:
            self._unwritten.append((self._sources[source], data, time.time_ns()))
            self._unwritten_size += len(data)
        else:
            self._loop.forget(source)
            del self._sources[source]
        return len(data)

    def _adjust(self) -> None:
        """Write what may be written, and read on only if there will be room for more."""
        before = self._log.size, self.write_error
        self.write_error = 0
        try:
            self._flush()
            if self._sources and self._log.size and self._may_wait:
                # For the next piece, and for what is left in two pipes if the container then ends.
                self._log.make_room(3 * self._pipe_size)
        except OSError as error:
            self.write_error = error.errno or 0
            self._loop.later(_RETRY_SECONDS, self._adjust)
        if self._reads_ahead:
            self._pause(self._unwritten_size > _MOST_READ_AHEAD)
        else:
            self._pause(bool(self._unwritten or self.write_error) or self._is_held(_MARGIN))
        if before != (self._log.size, self.write_error):
            self._on_change()

    def _flush(self) -> None:
        while self._unwritten and not self._is_held(2 * LARGEST):
            stream, data, moment = self._unwritten[0]
            try:
                self._log.append(stream, data, moment)
            except OSError:
                if self._may_wait:
                    raise
                self._dropped += len(data)
            del self._unwritten[0]
            self._unwritten_size -= len(data)

    def _pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            for source in self._sources:
                if is_paused:
                    self._loop.forget(source)
                else:
                    self._loop.on(source, partial(self._copy, source))

    def _is_held(self, length: int) -> bool:
        """Whether that much more output would overwrite what a reader is yet to get."""
        shape = self._log.shape
        overwritten = self._log.size + length - shape.ring
        if overwritten <= shape.head or not self._may_wait:
            return False
        if self._held is not None and self._held < overwritten:
            return True
        while self._readers and self._readers[0][0] < overwritten:
            if self._watch(self._readers[0][1]):
                return True
            del self._readers[0]
        return False

    def _watch(self, process: Identity) -> bool:
        """Whether a reader's process lives. If so, its end will be noticed."""
        if self._watched and self._watched[0] == process:
            return True
        self._unwatch()
        try:
            pidfd = open_process(process)
        except OSError:  # No descriptor is free just now.
            self._loop.later(_RETRY_SECONDS, self._adjust)
            return True
        if pidfd is not None:
            self._watched = process, pidfd
            self._loop.on(pidfd, self._reader_ended)
        return pidfd is not None

    def _unwatch(self) -> None:
        if self._watched:
            self._loop.forget(self._watched[1])
            os.close(self._watched[1])
            self._watched = None

    def _reader_ended(self) -> None:
        self._unwatch()
        self._adjust()
