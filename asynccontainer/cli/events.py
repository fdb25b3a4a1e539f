"""The `events` command."""

from __future__ import annotations

import json
from types import SimpleNamespace

from asynccontainer.cli import output
from asynccontainer.client.blocking import Client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def events(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    client, after, follow = Client(settings), arguments.after, not arguments.no_follow
    if after is None:
        after = client.call("last_event") if follow else 0
    for event in client.events(after, follow=follow):
        output.write_line(json.dumps(event) if arguments.json else _describe(event))


def _describe(event: dict[str, Any]) -> str:
    facts = [event["reason"]] if event["reason"] else []
    if event["exit_code"] is not None:
        facts.append(f"code {event['exit_code']}")
    if event["restarts"]:
        facts.append(f"restart {event['restarts']}")
    line = "{number}  {time}  {id}  {name}  {state}".format_map(event)
    if facts:
        line += f" ({', '.join(facts)})"
    if event["message"]:
        line += f": {output.one_line(event['message'])}"
    return output.printable(line)
