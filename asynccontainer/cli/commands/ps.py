"""Commands that report on containers."""

from __future__ import annotations

from types import SimpleNamespace

from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client


def ps(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    filters = Filters(arguments.filter)
    listed = Client(settings).call("containers", all=arguments.all or bool(filters.states))
    statuses = [status for status in listed if filters.admit(status)]
    ids = [status["id"] for status in statuses]
    if arguments.json:
        output.write_json(ids if arguments.quiet else statuses)
    elif not arguments.quiet:
        from asynccontainer.cli.display import views

        views.containers(statuses)
    elif ids:
        output.write_line("\n".join(ids))


def inspect(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    output.write_json(Client(settings).call("status", ref=arguments.ref))


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Repeated here, since the status types are slow to import.
STATES = ("provisioning", "queued", "preparing", "isolating", "running", "destroying", "terminated")


class Filters:
    def __init__(self, texts: list[str]) -> None:
        self.states: list[str] = []
        self._labels: list[tuple[str, str, str]] = []
        self._names: list[str] = []
        for text in texts:
            kind, _, value = text.partition("=")
            if kind == "label" and value:
                self._labels.append(value.partition("="))
            elif kind == "name" and value:
                self._names.append(value)
            elif kind in ("state", "status"):
                self.states.append(_state(value))
            else:
                known = "label=KEY[=VALUE], state=STATE or name=TEXT"
                raise UsageError("ps", f"unknown filter {text[:80]!r}; use {known}")

    def admit(self, status: dict[str, Any]) -> bool:
        labels = status["labels"]
        return (
            (not self.states or status["state"] in self.states)
            and (not self._names or any(name in status["name"] for name in self._names))
            and all(
                labels.get(key) == value if equals else key in labels
                for key, equals, value in self._labels
            )
        )


def _state(word: str) -> str:
    state = "terminated" if word == "exited" else word
    if state not in STATES:
        raise UsageError("ps", f"unknown state {word[:80]!r}; use one of {', '.join(STATES)}")
    return state
