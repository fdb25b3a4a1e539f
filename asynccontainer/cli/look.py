"""Commands that report on containers."""

from __future__ import annotations

from types import SimpleNamespace

from asynccontainer.cli import output
from asynccontainer.cli.filters import Filters
from asynccontainer.client.blocking import Client


def ps(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    filters = Filters(arguments.filter)
    listed = Client(settings).call("containers", all=arguments.all or bool(filters.states))
    statuses = [status for status in listed if filters.admit(status)]
    ids = [status["id"] for status in statuses]
    if arguments.json:
        output.write_json(ids if arguments.quiet else statuses)
    elif not arguments.quiet:
        from asynccontainer.cli import views

        views.containers(statuses)
    elif ids:
        output.write_line("\n".join(ids))


def inspect(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    output.write_json(Client(settings).call("status", ref=arguments.ref))
