"""`ps` and `inspect`."""

from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output, views
from asynccontainer.client.blocking import Client


def ps(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `ps` command."""
    filters = Filters(arguments.filter)
    listed = Client(settings).call("containers", all=arguments.all or bool(filters.states))
    statuses = [status for status in listed if filters.admit(status)]
    ids = [status["id"] for status in statuses]
    if arguments.json:
        output.write_json(ids if arguments.quiet else statuses)
    elif not arguments.quiet:
        views.containers(statuses)
    elif ids:
        output.write_line("\n".join(ids))


def inspect(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `inspect` command."""
    output.write_json(Client(settings).call("status", ref=arguments.ref))


# The states of `status.py`, repeated here since that module is slow to import.
STATES = ("provisioning", "queued", "preparing", "isolating", "running", "destroying", "terminated")


class Filters:
    """The filters of `ps`. As in Docker, every label must match, and one state and one name."""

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
        """Whether a container passes the filters."""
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
