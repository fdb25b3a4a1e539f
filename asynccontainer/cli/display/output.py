"""Writing to the standard streams: whole, unbuffered, and with users' text made harmless."""

import json
import os
import select
import sys
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rich.console import Console

STDOUT, STDERR = 1, 2
STREAMS = {"stdout": STDOUT, "stderr": STDERR}

_COLOURS = {"red": 31, "yellow": 33}


def write(fd: int, data: bytes) -> None:
    """Write all of it, even to a descriptor that another program has made non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def encoding() -> str:
    """The encoding of standard output."""
    return sys.stdout.encoding if sys.stdout else "utf-8"


def write_line(text: str, fd: int = STDOUT) -> None:
    """Write one line of text."""
    write(fd, f"{text}\n".encode(encoding(), "backslashreplace"))


def write_json(value: object) -> None:
    """Write a value to standard output as indented JSON."""
    write_line(json.dumps(value, indent=2))


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would obey spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def one_line(message: str) -> str:
    """A cause and its remedy as one line of prose."""
    *causes, remedy = message.split("\n")
    return ". ".join([*(cause.rstrip(".") for cause in causes), remedy])


def _wants_colour(fd: int) -> bool:
    return can_redraw(fd) and not os.environ.get("NO_COLOR")


def can_redraw(fd: int) -> bool:
    """Whether `fd` is a terminal whose cursor can be moved."""
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


def console(fd: int) -> "Console":
    """A rich console for a terminal. rich is slow to import, so pipes do without it."""
    from rich.console import Console

    colours: Literal["standard"] | None = "standard" if _wants_colour(fd) else None
    return Console(stderr=fd == STDERR, force_terminal=True, color_system=colours)


def note(message: str) -> None:
    """Tell the user something, in one line that stands out from a container's output."""
    _say(printable(one_line(message)), "yellow")


def complain(message: str) -> None:
    """Report an error in at most two lines: the cause and the remedy."""
    _say("\n".join(map(printable, message.rsplit("\n", 1))), "red")


def _say(text: str, colour: str) -> None:
    prefix = "asynccontainer:"
    if _wants_colour(STDERR):
        prefix = f"\x1b[1;{_COLOURS[colour]}m{prefix}\x1b[0m"
    try:
        write_line(f"{prefix} {text}", STDERR)
    except OSError:
        return  # There is nowhere left to say it, and the exit code still counts.


def fill_closed_streams() -> None:
    """Open /dev/null on closed standard streams, or a socket could get one and our output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(fd, True)
    os.close(fd)
