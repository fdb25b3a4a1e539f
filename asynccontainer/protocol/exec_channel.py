"""A channel to a container's supervisor, as `exec` and `input` give it. Nothing here waits."""

from __future__ import annotations

import fcntl
import os
import select
import struct
import termios

from asynccontainer.errors import Error
from asynccontainer.linux.terminals import open_slave
from asynccontainer.runtime import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

READ_SIZE = 1 << 20
_MOST_DESCRIPTORS = 3
# A terminal's count leaves out what is on its way, but it never holds as much as this.
_MOST_IN_TERMINAL = 256 << 10
_CTRL_D = b"\x04"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1


def hear(channel: socket.socket) -> protocol.Message:
    """The next message. Its kind is "gone" if the supervisor is."""
    message = protocol.receive(channel, _MOST_DESCRIPTORS) or {"kind": "gone", "descriptors": []}
    expected = 1 if message["kind"] == "input" else len(message.get("names", ()))
    if len(message["descriptors"]) < expected:
        for descriptor in message["descriptors"]:
            os.close(descriptor)
        raise Error("cannot take the command's streams: too many open files; raise `ulimit -n`")
    return message


def streams(started: protocol.Message) -> dict[str, int]:
    """The descriptors of a `started` message, by name."""
    return dict(zip(started["names"], started["descriptors"], strict=True))


def left_in(descriptor: int) -> int:
    """How much to read once the command has ended. Its children may write for ever."""
    if os.isatty(descriptor):
        return _MOST_IN_TERMINAL
    count: int = struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))[0]
    return count


class EndOfInput:
    """The end of a terminal's input: Ctrl-D, typed again whenever all input has been read.

    One is not enough. A shell that turns on line editing reads a waiting Ctrl-D as a NUL, and a
    program that the shell runs uses one up.
    """

    def __init__(self, master: int, last_byte: bytes) -> None:
        self._master = os.dup(master)
        self._is_mid_line = last_byte not in (b"", b"\n", b"\r")
        self._pause: float = 0

    def type(self) -> float | None:
        """Type it if it is due. Gives the seconds until the next call, or None if none helps."""
        try:
            if not self._pause:
                # After part of a line, the first Ctrl-D only ends that.
                keys = _CTRL_D * (2 if self._is_mid_line else 1)
            elif self._has_unread_input():
                keys = b""
            elif self._is_mid_line and not termios.tcgetattr(self._master)[3] & termios.ICANON:
                # A line editor takes Ctrl-D for the end only on an empty line.
                keys, self._is_mid_line = b"\n", False
            else:
                keys = _CTRL_D
            os.write(self._master, keys)
        except BlockingIOError:
            pass  # The terminal is full, and a later call gets through.
        except (OSError, termios.error):
            return None
        self._pause = min(max(1.5 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        return self._pause

    def close(self) -> None:
        """Close our copy of the terminal."""
        os.close(self._master)

    def _has_unread_input(self) -> bool:
        slave = open_slave(self._master)  # Only for a moment, or the master would never hang up.
        try:
            unread = select.poll()
            unread.register(slave, select.POLLIN)
            return bool(unread.poll(0))
        finally:
            os.close(slave)


def outcome(last: protocol.Message) -> dict[str, object]:
    """What a channel's last message means, in the keys of a status."""
    if last["kind"] == "ended":
        signal = last.get("signal")
        reason = "timeout" if last.get("timed_out") else "signaled" if signal else "exited"
        code = 128 + signal if signal else last["code"]
        if last.get("out_of_memory") and reason != "timeout":
            message = "the container ran out of memory while the command ran"
            return _keys("oom", exit_code=code, signal=signal, message=message)
        return _keys(reason, exit_code=code, signal=signal)
    if last["kind"] == "failed":
        cause = last.get("exec_error")
        code = {"not_executable": 126, "not_found": 127}.get(cause or "")
        return _keys("launch_failed", exit_code=code, exec_error=cause, message=last["text"])
    return _keys("lost", message="the container ended before the command reported its end")


def _keys(reason: str, **known: object) -> dict[str, object]:
    unknown = dict.fromkeys(("exit_code", "signal", "exec_error", "message"))
    return {"reason": reason, **unknown, **known}
