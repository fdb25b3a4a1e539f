"""Tables: fitted and coloured on a terminal; plain, aligned and whole anywhere else."""

import os
import unicodedata
from collections.abc import Sequence

from asynccontainer.cli.display import output

# Text, or text with a rich style.
Cell = str | tuple[str, str]

_GAP = 2
# Any narrower and the last column would wrap into a sliver.
_MIN_LAST_WIDTH = 24
_SIZE_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def show(headers: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    output.write_line(render(headers, rows))


def render(headers: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """A table. Its last column is for prose, and is the only one that is ever wrapped."""
    styled = [[(header, "bold") for header in headers], *[list(map(_clean, row)) for row in rows]]
    widths = [max(_width(text) for text, _ in column) for column in zip(*styled, strict=True)]
    if os.isatty(output.STDOUT):
        return _draw(styled, widths)
    lines = [
        "".join(_pad(text, width) for (text, _), width in zip(row, widths, strict=True)).rstrip()
        for row in styled
    ]
    return "\n".join(lines)


def size(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, scale in _SIZE_UNITS:
        if count >= scale:
            return f"{round(count / scale, 1):g} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short_id(digest: str) -> str:
    return digest.rpartition(":")[2][:12]


def _clean(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return output.printable(text), style


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def _pad(text: str, width: int) -> str:
    return text + " " * (width + _GAP - _width(text))


def _draw(rows: list[list[tuple[str, str]]], widths: list[int]) -> str:
    from rich.console import Console
    from rich.text import Text

    console = Console(color_system="standard" if output.wants_colour(output.STDOUT) else None)
    indent = sum(width + _GAP for width in widths[:-1])
    # On a narrow terminal the prose goes beneath its row, so that no id or name is broken.
    beneath = console.width - indent < min(widths[-1], _MIN_LAST_WIDTH)
    if beneath:
        indent = 2 * _GAP
    lines = []
    for number, (*cells, (prose, prose_style)) in enumerate(rows):
        padded = zip(cells, widths[:-1], strict=True)
        line = Text.assemble(*[(_pad(text, width), style) for (text, style), width in padded])
        room = max(console.width - indent, 1)
        parts = list(Text(prose, prose_style).wrap(console, room)) if prose else []
        if parts and not beneath:
            line.append(parts.pop(0))
        lines.append(line)
        if number:
            lines.extend(Text(" " * indent) + part for part in parts)
    with console.capture() as drawn:
        for line in lines:
            line.rstrip()
            console.print(line, soft_wrap=True)
    return drawn.get().removesuffix("\n")
