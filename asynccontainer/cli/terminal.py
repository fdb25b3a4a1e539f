"""Joining our standard input and terminal to a container's."""

import fcntl
import os
import select
import signal
import struct
import termios
import time
import tty
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from threading import Thread
from typing import Any, Self

from asynccontainer.cli.display import output
from asynccontainer.cli.signals import Detached
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error
from asynccontainer.protocol import exec_channel
from asynccontainer.protocol.exec_channel import EndOfInput

DETACH_KEYS = b"\x10\x11"  # Ctrl-P Ctrl-Q, as in Docker.

_STDIN = 0
_FATAL = ("SIGHUP", "SIGQUIT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
_DETACH_SIGNAL = signal.SIGRTMIN


def window() -> tuple[int, int] | None:
    """The rows and columns of our terminal."""
    for fd in (output.STDOUT, _STDIN, output.STDERR):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return None


class Keyboard:
    """Forwards our input to `target` within the block: a terminal, or a pipe that our EOF closes.

    With a terminal at both ends every key is the container's, Ctrl-C and Ctrl-Z included.
    With `once`, the end of a file or pipe is typed into a terminal as Ctrl-D.
    """

    def __init__(
        self, target: int, *, interactive: bool, once: bool = True, detachable: bool = False
    ) -> None:
        self._once = once
        self._target = target
        self._interactive = interactive
        self._is_terminal = os.isatty(target)
        self._is_raw = interactive and self._is_terminal and os.isatty(_STDIN)
        self._detachable = detachable and self._is_raw
        self._undo = ExitStack()
        self._cooked: list[Any] = []
        self._active = False

    def __enter__(self) -> Self:
        with ExitStack() as self._undo:
            if self._is_terminal:
                self._on(signal.SIGWINCH, self._resize)
                self._resize()
            if self._is_raw:
                self._take_terminal()
            self._undo = self._undo.pop_all()
        self._active = True
        if self._interactive:
            # A thread, since our standard input is shared and must stay blocking.
            Thread(target=self._forward, daemon=True).start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._active = False
        self._undo.close()

    def _take_terminal(self) -> None:
        self._cooked = termios.tcgetattr(_STDIN)
        for name in _FATAL:
            if signal.getsignal(number := signal.Signals[name]) == signal.SIG_DFL:
                self._on(number, self._obey)
        self._on(signal.SIGTSTP, self._obey)
        self._on(signal.SIGCONT, self._resume)
        # Never undone: the keys may be pressed just as the container ends.
        signal.signal(_DETACH_SIGNAL, self._detach)
        self._undo.callback(self._restore)
        tty.setraw(_STDIN, termios.TCSANOW)  # What was typed ahead is kept.

    def _on(self, number: int, handler: Callable[..., None]) -> None:
        self._undo.callback(signal.signal, number, signal.signal(number, handler))

    def _restore(self) -> None:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(_STDIN, termios.TCSANOW, self._cooked)

    def _obey(self, number: int, _frame: object) -> None:
        """End or stop as the signal asks, with the terminal as we found it."""
        self._restore()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._obey)
        self._resume()

    def _resume(self, *_signal: object) -> None:
        with suppress(termios.error):
            tty.setraw(_STDIN, termios.TCSANOW)
        self._resize()

    def _resize(self, *_signal: object) -> None:
        if size := window():
            with suppress(OSError):
                fcntl.ioctl(self._target, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def _detach(self, *_signal: object) -> None:
        if self._active:
            self._active = False
            raise Detached

    def _forward(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTTIN})
        held, last = b"", b"\n"
        while (data := self._read()) and self._active:
            if self._detachable:
                data, keys, _ = (held + data).partition(DETACH_KEYS)
                if keys:
                    self._send(data)
                    os.kill(os.getpid(), _DETACH_SIGNAL)
                    return
                held = DETACH_KEYS[:1] if data.endswith(DETACH_KEYS[:1]) else b""
                data = data.removesuffix(held)
            # In raw mode the detach keys are the only way out, even if nobody reads.
            if not self._send(data) and not self._detachable:
                break
            last = data[-1:]
        if not self._is_terminal:
            os.close(self._target)
        elif self._once and self._active and not self._is_raw:  # A raw one has only hung up.
            with closing(EndOfInput(self._target, last)) as end:
                while self._active and (pause := end.type()):
                    time.sleep(pause)

    def _read(self) -> bytes:
        """The next input. Once the block has ended, that is left for a later `Keyboard`."""
        while True:
            try:
                select.select([_STDIN], [], [])
                return os.read(_STDIN, 1 << 20) if self._active else b""
            except BlockingIOError:
                continue
            except OSError:
                return b""

    def _send(self, data: bytes) -> bool:
        try:
            output.write(self._target, data)
        except OSError:
            return False  # The command has closed its input.
        return True


def join(
    client: Client, id: str, *, interactive: bool, once: bool
) -> AbstractContextManager[object]:
    """Feed a container's input within the block. With `once`, our EOF is the container's too."""
    try:
        with client.call("input", ref=id, once=once) as channel:
            channel.setblocking(True)
            answer = exec_channel.hear(channel)
    except Error:
        if once and client.call("status", ref=id)["state"] == "running":
            raise
        return nullcontext()
    if not answer["descriptors"]:
        return nullcontext()  # It has just ended, or takes no input.
    return Keyboard(answer["descriptors"][0], interactive=interactive, once=once, detachable=True)
