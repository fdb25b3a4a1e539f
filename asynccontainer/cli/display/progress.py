"""How far a pull has come, on standard error: bars on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from asynccontainer.cli.display import output, table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Layer = dict[str, Any]

_FINISHED = ("done", "stored")
_REDRAW_SECONDS = 0.05
_REPORT_SECONDS = 10
_NARROWEST_BAR, _WIDEST_BAR = 10, 40


class Progress:
    def __init__(self, image: str) -> None:
        can_redraw = os.isatty(output.STDERR) and os.environ.get("TERM") != "dumb"
        self._image = image
        self._view = _Bars() if can_redraw else _Lines()
        self._layers: list[Layer] = []

    def update(self, layers: list[Layer]) -> None:
        if not layers:
            return
        if not self._layers:
            count = table.counted(len(layers), "layer")
            output.note(f"pulling {self._image}: {count}, {table.size(_size(layers))}")
        self._layers = layers
        self._view.show(layers)

    def complete(self) -> None:
        """The pull has succeeded, though its last snapshot may have been skipped."""
        self.update(
            [
                layer if layer["state"] in _FINISHED else layer | {"state": "done"}
                for layer in self._layers
            ]
        )


class _Lines:
    """A line when a layer is finished, and one now and then to show that the pull is alive."""

    def __init__(self) -> None:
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
            output.note(f"pulled {table.size(done)} of {table.size(size)}")


class _Bars:
    """Redrawn in place. No mode of the terminal is changed, so a kill leaves nothing to undo."""

    def __init__(self) -> None:
        self._lines: list[str] = []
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
        columns, rows = os.get_terminal_size(output.STDERR)
        # The cursor could not go back over a line that has wrapped or scrolled away.
        width, room = (columns or 80) - 1, max((rows or 24) - 2, 2)
        shown = layers if len(layers) <= room else _busiest(layers, room - 1)
        lines = [_bar(layer, width) for layer in shown]
        if shown is not layers:
            finished = sum(layer["state"] in _FINISHED for layer in layers)
            lines.append(f"{finished} of {len(layers)} layers are finished"[:width])
        if lines != self._lines:
            back = f"\x1b[{len(self._lines)}A" if self._lines else ""
            text = "".join(f"\r\x1b[K{line}\n" for line in lines)
            self._lines = lines
            output.write(output.STDERR, f"{back}{text}\x1b[J".encode("ascii", "replace"))


def _busiest(layers: list[Layer], count: int) -> list[Layer]:
    """Those that are being pulled, then those that wait, in the image's order."""
    urgency = {"pulling": 0, "waiting": 1}
    ranked = sorted(range(len(layers)), key=lambda at: urgency.get(layers[at]["state"], 2))
    return [layers[at] for at in sorted(ranked[:count])]


def _bar(layer: Layer, width: int) -> str:
    done, size = _done(layer), layer["size"]
    share = done / size if size else float(layer["state"] in _FINISHED)
    head = f"{_name(layer):<12}  {layer['state']:<7}"
    tail = f"{int(share * 100):>3}% of {table.size(size):<10}"
    length = min(width - len(head) - len(tail) - 5, _WIDEST_BAR)
    bar = f"[{'=' * int(share * length):<{length}}] " if length >= _NARROWEST_BAR else ""
    return f"{head}  {bar}{tail}"[:width].rstrip()


def _name(layer: Layer) -> str:
    return table.short_id(output.printable(layer["digest"]))


def _done(layer: Layer) -> int:
    done: int = layer["size"] if layer["state"] in _FINISHED else min(layer["done"], layer["size"])
    return done


def _size(layers: list[Layer]) -> int:
    return sum(layer["size"] for layer in layers)
