"""How far a pull or a push has come, on standard error: bars on a terminal, or else lines."""

import time
from contextlib import suppress
from typing import Any

from asynccontainer.cli.display import output, table

Layer = dict[str, Any]

_FINISHED = ("done", "stored")
_REDRAW_SECONDS = 0.05
_REPORT_SECONDS = 10
_WIDEST_BAR = 40
# The width of a layer's line without its bar.
_TEXT_WIDTH = 41


class Progress:
    """The display of one image's pull, or with that `verb`, its push."""

    def __init__(self, image: str, verb: str = "pull") -> None:
        self._image, self._verb = image, verb
        self._view = _Bars() if output.can_redraw(output.STDERR) else _Lines(verb)
        self._layers: list[Layer] = []

    def update(self, layers: list[Layer]) -> None:
        """Show a snapshot of the layers."""
        if not layers:
            return
        if not self._layers:
            count = table.counted(len(layers), "layer")
            output.note(f"{self._verb}ing {self._image}: {count}, {table.size(_size(layers))}")
        self._layers = layers
        self._view.show(layers)

    def complete(self) -> None:
        """Show every layer as finished, since the last snapshot may have been skipped."""
        self.update(
            [
                layer if layer["state"] in _FINISHED else layer | {"state": "done"}
                for layer in self._layers
            ]
        )


class _Lines:
    """A line when a layer is finished, and one now and then to show that the pull is alive."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._finished: set[str] = set()
        self._reported = time.monotonic()

    def show(self, layers: list[Layer]) -> None:
        for layer in layers:
            if layer["state"] in _FINISHED and layer["digest"] not in self._finished:
                self._finished.add(layer["digest"])
                output.note(f"layer {_name(layer)}: {layer['state']}, {table.size(layer['size'])}")
        done, size = sum(map(_done, layers)), _size(layers)
        if done < size and time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            output.note(f"{self._verb}ed {table.size(done)} of {table.size(size)}")


class _Bars:
    """A bar for each layer, redrawn in place."""

    def __init__(self) -> None:
        from rich.live import Live

        console = output.console(output.STDERR)
        self._live = Live(
            console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._states: list[str] = []
        self._drawn = 0.0

    def show(self, layers: list[Layer]) -> None:
        states = [layer["state"] for layer in layers]
        if states == self._states and time.monotonic() - self._drawn < _REDRAW_SECONDS:
            return
        self._states, self._drawn = states, time.monotonic()
        with suppress(OSError):  # The pull goes on without its terminal.
            self._draw(layers)

    def _draw(self, layers: list[Layer]) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        console = self._live.console
        # The cursor could not go back to a line that has scrolled away.
        room = max(console.height - 2, 2)
        shown = layers if len(layers) <= room else _busiest(layers, room - 1)
        length = min(console.width - _TEXT_WIDTH - 1, _WIDEST_BAR)
        grid = Table.grid(Column(no_wrap=True), padding=(0, 1))
        for layer in shown:
            share = _done(layer) / layer["size"] if layer["size"] else layer["state"] in _FINISHED
            head = f"{_name(layer)}  {layer['state']:<7}"
            tail = f"{int(share * 100):>3}% of {table.size(layer['size'])}"
            if length > 0:
                grid.add_row(Text(head), ProgressBar(1, share, width=length), tail)
            else:
                grid.add_row(Text(f"{head} {tail}"))
        finished = sum(layer["state"] in _FINISHED for layer in layers)
        summary = [] if shown is layers else [f"{finished} of {len(layers)} layers are finished"]
        # The cursor stays visible on an empty last line, so a kill leaves nothing to undo.
        with console:
            self._live.start()
            console.show_cursor()
            self._live.update(Group(grid, *map(Text, summary), ""), refresh=True)


def _busiest(layers: list[Layer], count: int) -> list[Layer]:
    """Those that are being pulled, then those that wait, in the image's order."""
    urgency = {"pulling": 0, "packing": 0, "pushing": 0, "waiting": 1}
    ranked = sorted(range(len(layers)), key=lambda at: urgency.get(layers[at]["state"], 2))
    return [layers[at] for at in sorted(ranked[:count])]


def _name(layer: Layer) -> str:
    return table.short_id(output.printable(layer["digest"]))


def _done(layer: Layer) -> int:
    done: int = layer["size"] if layer["state"] in _FINISHED else min(layer["done"], layer["size"])
    return done


def _size(layers: list[Layer]) -> int:
    return sum(layer["size"] for layer in layers)
