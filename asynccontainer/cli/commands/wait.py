"""`wait`: following containers to their ends, and exiting as the first that failed."""

from contextlib import suppress
from types import SimpleNamespace

from asynccontainer.cli import codes
from asynccontainer.cli.display import output
from asynccontainer.cli.display.narration import GroupNarrator, Narrator, Status
from asynccontainer.cli.targets import Targets
from asynccontainer.client.blocking import Client
from asynccontainer.errors import NotFoundError

_KEYS_OF_AN_END = ("state", "reason", "exit_code", "message", "restarts", "preemptions")


def wait(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `wait` command."""
    targets = Targets(settings, arguments.refs)
    is_one = len(targets.refs) == 1 and not targets.arrays
    finals = [_wait_for_one(targets.client, *targets.refs)] if is_one else _wait_for_all(targets)
    if arguments.json:
        output.write_json(finals[0] if is_one else finals)
    removed = {each["array_failure"] for each in finals if each["array"] in targets.arrays} - {None}
    for failure in sorted(removed):
        output.note(f"{failure}, and has been removed")
    return codes.of_first_failure(finals) or (codes.FAILED if removed else 0)


def _wait_for_one(client: Client, ref: str) -> Status:
    narrator = Narrator()
    for status in client.changes(ref):
        narrator.tell(status)
    return status


def _wait_for_all(targets: Targets) -> list[Status]:
    """The final statuses. Events tell every end on one connection, even of what is then removed."""
    client, narrator = targets.client, GroupNarrator()
    last_event = client.call("last_event")
    listed = {each["id"]: each for each in client.call("containers", all=True)}
    targets.keep_members(listed)
    found = (listed.get(ref) or client.call("status", ref=ref) for ref in targets.refs)
    statuses = {status["id"]: status for status in found}
    for status in statuses.values():
        narrator.tell(status)
    live = {id for id, status in statuses.items() if status["state"] != "terminated"}
    events = client.events(last_event, follow=True)
    while live:
        event = next(events)
        if (id := event["id"]) in live and event["state"] == "terminated":
            live.remove(id)
            statuses[id] |= {key: event[key] for key in _KEYS_OF_AN_END}
            with suppress(NotFoundError):
                statuses[id] = client.call("status", ref=id)
            narrator.tell(statuses[id])
    return [status | {"spec": None} for status in statuses.values()]
