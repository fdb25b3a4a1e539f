"""A command on a real pseudo-terminal, as its controlling terminal."""

import fcntl
import os
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager

CTRL_C = b"\x03"


class Terminal:
    def __init__(self, master, process):
        self.process = process
        self.screen = b""
        self._master = master

    def press(self, keys):
        os.write(self._master, keys)

    def expect(self, text):
        while text.encode() not in self.screen:
            assert self._read(), f"{text!r} never came: {self.screen!r}"

    def expect_count(self, text, count):
        while self.screen.count(text.encode()) < count:
            assert self._read(), f"{text!r} came too seldom: {self.screen!r}"

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def is_raw(self):
        return not termios.tcgetattr(self._master)[3] & termios.ICANON

    def finish(self):
        while self._read():
            pass
        return self.process.wait()

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def _read(self):
        try:
            data = os.read(self._master, 65536)
        except OSError:  # EIO: nobody has the other end any more.
            return False
        self.screen += data
        return bool(data)


@contextmanager
def on_terminal(site, *arguments, columns=120, program=("-m", "asynccontainer"), **variables):
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    inherited = {k: v for k, v in site.env.items() if k not in ("NO_COLOR", "COLUMNS")}
    process = subprocess.Popen(
        # A test runner that was started in the background ignores SIGINT, and would pass that on.
        [
            *("env", "--default-signal"),
            *("setsid", "--ctty"),
            sys.executable,
            *program,
            *arguments,
        ],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        env=inherited | {"TERM": "xterm"} | variables,
    )
    os.close(slave)
    terminal = Terminal(master, process)
    try:
        yield terminal
    finally:
        terminal.hang_up()
        process.kill()
        process.wait()
