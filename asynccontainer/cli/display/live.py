"""A report that is redrawn each second, on the terminal's alternate screen."""

import signal
import time
from collections.abc import Callable

from asynccontainer.cli.display import output

_REFRESH_SECONDS = 1


def show(draw: Callable[[], str], hint: str) -> None:
    """Show the text of `draw` until Ctrl-C. `hint` says how to see the lines that do not fit."""
    from rich.control import Control
    from rich.text import Text

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the screen is restored.
    console, text = output.console(output.STDOUT), draw()
    with console.screen(hide_cursor=False) as screen:
        while True:
            lines, room = text.split("\n"), max(console.height, 2)
            if len(lines) > room:
                lines[room - 1 :] = [f"and {len(lines) - room + 1} more lines; {hint}"]
            console.control(Control.home())
            screen.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"))
            time.sleep(_REFRESH_SECONDS)
            text = draw()
