"""A report that is drawn anew each second, on the terminal's second screen."""

import os
import time
from collections.abc import Callable

from asynccontainer.cli.display import output

_REFRESH_SECONDS = 1
_SECOND_SCREEN, _FIRST_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_REST = "\x1b[H", "\x1b[K", "\x1b[J"


def is_possible() -> bool:
    return os.isatty(output.STDOUT) and os.environ.get("TERM") != "dumb"


def show(draw: Callable[[], str], hint: str) -> None:
    """Until Ctrl-C. `hint` says how to see what does not fit."""
    import signal

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the screen is given back.
    text = draw()
    try:
        output.write(output.STDOUT, _SECOND_SCREEN)
        while True:
            # Each line is written over the last one's, since clearing the screen first flickers.
            frame = "\n".join(_CLEAR_LINE + line for line in _fitted(text.split("\n"), hint))
            output.write_line(_HOME + frame + _CLEAR_REST)
            time.sleep(_REFRESH_SECONDS)
            text = draw()
    finally:
        output.write(output.STDOUT, _FIRST_SCREEN)


def _fitted(lines: list[str], hint: str) -> list[str]:
    room = max((os.get_terminal_size(output.STDOUT).lines or 24) - 1, 2)
    if len(lines) <= room:
        return lines
    return [*lines[: room - 1], f"and {len(lines) - room + 1} more lines; {hint}"]
