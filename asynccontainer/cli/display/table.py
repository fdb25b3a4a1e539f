"""Tables: fitted and coloured on a terminal; plain, aligned and whole anywhere else."""

import os
import unicodedata
from collections.abc import Sequence

from asynccontainer.cli.display import output

# Text, or text with a rich style.
Cell = str | tuple[str, str]

_GAP = 2
# Prose that has less room than this goes beneath its row.
_MIN_PROSE = 24
# From this many columns on, a terminal has room for long bars and lists.
_WIDE = 110
# The columns of free text, which give way on a narrow terminal. No other is ever cut.
_SHORTENED, _WRAPPED = ("NAME", "OWNER", "USER", "MODEL"), ("VALUE", "REQUEST")
_SIZE_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def show(headers: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """Print a table."""
    output.write_line(render(headers, rows))


def render(
    headers: Sequence[str], rows: Sequence[Sequence[Cell]], optional: Sequence[str] = ()
) -> str:
    """A table whose last column is prose. A terminal drops `optional` columns until it fits."""
    styled = [[(header, "bold") for header in headers], *[list(map(_clean, row)) for row in rows]]
    columns = zip(headers, zip(*styled, strict=True), strict=True)
    widths = {header: max(_width(text) for text, _ in column) for header, column in columns}
    if os.isatty(output.STDOUT):
        return _draw([dict(zip(headers, row, strict=True)) for row in styled], widths, optional)
    lines = (
        "".join(_pad(text, widths[header]) for header, (text, _) in zip(headers, row, strict=True))
        for row in styled
    )
    return "\n".join(map(str.rstrip, lines))


def is_narrow(columns: int = _WIDE) -> bool:
    """Whether standard output is a terminal of fewer columns, which needs a compact table."""
    return os.isatty(output.STDOUT) and output.console(output.STDOUT).width < columns


def size(count: int | None) -> str:
    """A number of bytes in binary units."""
    if count is None:
        return "unknown"
    for unit, scale in _SIZE_UNITS:
        if count >= scale:
            return f"{round(count / scale, 1):g} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    """A count and its noun, such as "2 layers"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short_id(digest: str) -> str:
    """The first twelve digits of a digest."""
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


def _draw(
    rows: list[dict[str, tuple[str, str]]], widths: dict[str, int], optional: Sequence[str]
) -> str:
    from rich.table import Column, Table
    from rich.text import Text

    console = output.console(output.STDOUT)
    last, last_width = widths.popitem()
    room, hidden = _fit(widths, console.width, min(last_width, _MIN_PROSE), optional)
    beneath = console.width - 2 * _GAP

    def draw(*cells: tuple[Text, int]) -> None:
        columns = (Column(width=n, overflow="fold") for _, n in cells)
        line = Table(*columns, box=None, show_header=False, padding=(0, _GAP, 0, 0))
        line.add_row(*(text for text, _ in cells))
        line.width = sum(width + _GAP for _, width in cells)
        console.print(line, crop=False)

    with console.capture() as drawn:
        for row in rows:
            cells = [(Text.styled(*row[name]), width) for name, width in widths.items()]
            for name, (text, width) in zip(widths, cells, strict=True):
                if name in _SHORTENED:
                    text.truncate(width, overflow="ellipsis")
            prose = Text.styled(*row[last])
            longest = max(map(_width, prose.plain.split()), default=0)
            if room >= max(min(prose.cell_len, _MIN_PROSE), longest, 1):
                draw(*cells, (prose, room))
                continue
            draw(*cells)
            if prose and row is not rows[0]:
                draw((Text(), _GAP), (prose, max(beneath, 1)))
        if hidden:
            console.print(Text.styled(f"a wider terminal adds {', '.join(hidden)}", "dim"))
    return "\n".join(map(str.rstrip, drawn.get().splitlines()))


def _fit(
    widths: dict[str, int], total: int, wanted: int, optional: Sequence[str]
) -> tuple[int, list[str]]:
    """Narrow `widths` to leave `wanted` for prose. Gives what is left, and the dropped columns."""

    def room() -> int:
        return total - sum(width + _GAP for width in widths.values())

    hidden = [name for name in optional if room() < wanted and widths.pop(name, 0)]
    texts = [name for name in widths if name in _SHORTENED + _WRAPPED]
    # Long text gives way to the prose; short text only to the terminal's edge.
    for floor, least in ((_MIN_PROSE, wanted), (len("OWNER"), -_GAP)):
        while (
            texts
            and room() < least
            and widths[widest := max(texts, key=widths.__getitem__)] > floor
        ):
            widths[widest] -= 1
    return room(), hidden
