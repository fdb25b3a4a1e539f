"""`usage`: GPU-hours by user and period. The calendar is the caller's, in its time zone."""

from __future__ import annotations

import csv
import io
import math
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.args.times import parse_time
from asynccontainer.cli.display import output, table
from asynccontainer.client.blocking import Client

# The ledger's grain, in seconds.
_QUARTER = 900
_LABELS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "total": "total"}
_COLUMNS = ("period", "start", "end", "user", "uid", "gpu_hours")
_FORMULA_MARKS = ("=", "+", "-", "@")

_Row = dict[str, Any]


def usage(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `usage` command."""
    if arguments.json and arguments.csv:
        raise UsageError("usage", "choose either --json or --csv")
    rows = _rows(Client(settings), *_range(arguments), arguments.by, arguments.user)
    if arguments.json:
        output.write_json(rows)
    elif arguments.csv:
        output.write_line(_as_csv(rows))
    else:
        cells = [[row["period"], row["user"], _hours(row["gpu_hours"])] for row in rows]
        table.show(["PERIOD", "USER", "GPU-HOURS"], cells)
        if not rows:
            who = "nobody has held a" if arguments.user is None else f"{arguments.user!r} held no"
            output.note(f"{who} GPU in that time")


def _range(arguments: SimpleNamespace) -> tuple[int | None, int]:
    """The range of --since and --until, widened to whole quarter hours."""
    since, until = (
        None if text is None else parse_time(text, "usage", flag)
        for flag, text in (("--since", arguments.since), ("--until", arguments.until))
    )
    if since is not None and until is not None and since >= until:
        raise UsageError("usage", "--since must be earlier than --until, which is not included")
    now = time.time()
    end = math.ceil(min(now, now if until is None else until) / _QUARTER) * _QUARTER
    return None if since is None else min(int(since // _QUARTER) * _QUARTER, end), end


def _rows(client: Client, since: int | None, until: int, by: str, user: str | None) -> list[_Row]:
    def ask(borders: list[int]) -> list[_Row]:
        found = client.call("usage", borders=borders)
        return [each for each in found if user in (None, each["user"], str(each["uid"]))]

    if not (found := ask([since or 0, until])):
        return []
    first = min(each["first"] for each in found)
    if by == "total":
        borders = [first if since is None else since, until]
    else:
        borders = [*(max(start, since or 0) for start in _starts(by, first, until)), until]
        found = ask(borders)
    found.sort(key=lambda each: (each["period"], -each["gpu_seconds"]))
    return [
        {
            "period": _local(borders[each["period"]]).strftime(_LABELS[by]),
            "start": _local(borders[each["period"]]).isoformat(),
            "end": _local(borders[each["period"] + 1]).isoformat(),
            "user": each["user"],
            "uid": each["uid"],
            "gpu_hours": round(each["gpu_seconds"] / 3600, 9),
        }
        for each in found
    ]


def _starts(by: str, first: int, until: int) -> Iterator[int]:
    """When each period begins, from the one that `first` is in."""
    day = _local(first).date()
    day -= timedelta(days={"day": 0, "week": day.weekday(), "month": day.day - 1}[by])
    while (start := int(datetime(day.year, day.month, day.day).timestamp())) < until:
        yield start
        day += timedelta(days={"day": 1, "week": 7, "month": 31}[by])
        if by == "month":
            day = day.replace(day=1)


def _local(moment: int) -> datetime:
    return datetime.fromtimestamp(moment).astimezone()


def _hours(hours: float) -> str:
    return (f"{hours:.2f}" if hours >= 0.005 else "<0.01").rjust(len("GPU-HOURS"))


def _as_csv(rows: list[_Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        name = output.printable(row["user"])
        if name.lstrip().startswith(_FORMULA_MARKS):  # A spreadsheet would run it.
            name = f"'{name}"
        writer.writerow(row | {"user": name, "gpu_hours": f"{row['gpu_hours']:.6f}"})
    return text.getvalue().removesuffix("\n")
