"""The `stats` command."""

import time
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.display import live, output, table
from asynccontainer.client.blocking import Client
from asynccontainer.errors import NotFoundError

# A rate takes two samples.
_FIRST_SECONDS = 0.25
_HEADERS = ["ID", "CPU", "CPU TIME", "MEMORY", "PEAK", "PIDS", "READ", "WRITTEN"]
# Shown only if some row has the key.
_FURTHER_HEADERS = {"net_sent": ["NET IN", "NET OUT"], "gpu_seconds": ["GPU", "GPU MEMORY"]}
# The order in which a narrow terminal drops columns.
_OPTIONAL = ("READ", "WRITTEN", "CPU TIME", "PEAK", "NET IN", "NET OUT")


class _UsageSampler:
    def __init__(self, client: Client, refs: list[str]) -> None:
        self._client = client
        self._named = [client.call("status", ref=ref) for ref in refs]
        # By id: when it was last sampled, and its CPU time then.
        self._earlier: dict[str, tuple[float, float]] = {}

    def take(self) -> list[dict[str, Any]]:
        rows, earlier, self._earlier = [], self._earlier, {}
        for status in self._named or self._client.call("containers"):
            id = status["id"]
            try:
                usage = self._client.call("stats", ref=id)
            except NotFoundError:
                continue
            now, used, percent = time.monotonic(), usage["cpu_seconds"], None
            if used is not None and usage["pids"]:
                self._earlier[id] = now, used
                if id in earlier:
                    then, used_then = earlier[id]
                    percent = round(100 * max(used - used_then, 0) / (now - then), 1)
            rows.append({"id": id, "name": status["name"], "cpu_percent": percent} | usage)
        return rows


def stats(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `stats` command."""
    sampler = _UsageSampler(Client(settings), arguments.refs)
    if any(row["pids"] for row in sampler.take()):
        time.sleep(_FIRST_SECONDS)
    if arguments.json:
        output.write_json(sampler.take())
    elif arguments.no_stream or not output.can_redraw(output.STDOUT):
        output.write_line(_table(sampler.take()))
    else:
        live.show(lambda: _table(sampler.take()), "--no-stream lists all")


def _table(rows: list[dict[str, Any]]) -> str:
    headers = [*_HEADERS]
    for key, further in _FURTHER_HEADERS.items():
        if any(row[key] is not None for row in rows):
            headers += further
    headers.append("NAME")
    picked = [[cells[name] for name in headers] for cells in map(_cells, rows)]
    return table.render(headers, picked, _OPTIONAL)


def _cells(row: dict[str, Any]) -> dict[str, table.Cell]:
    def number(key: str, form: str) -> str:
        return "-" if row[key] is None else form.format(row[key])

    def size(key: str) -> str:
        return "-" if row[key] is None else table.size(row[key])

    return {
        "ID": (row["id"], "dim"),
        "CPU": number("cpu_percent", "{:.0f}%"),
        "CPU TIME": number("cpu_seconds", "{:.2f}s"),
        "MEMORY": size("memory"),
        "PEAK": size("memory_peak"),
        "PIDS": number("pids", "{}"),
        "READ": size("io_read"),
        "WRITTEN": size("io_written"),
        "NET IN": size("net_received"),
        "NET OUT": size("net_sent"),
        "GPU": number("gpu_percent", "{:.0f}%"),
        "GPU MEMORY": size("gpu_memory"),
        "NAME": row["name"],
    }
