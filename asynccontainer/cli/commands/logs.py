"""`logs` and `events`: a container's output, and the changes of containers' states."""

import json
import time
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.args.times import parse_time
from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client


def logs(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `logs` command."""
    since = None if arguments.since is None else parse_time(arguments.since, "logs", "--since")
    chunks = Client(settings).timed_logs(
        arguments.ref, follow=arguments.follow, tail=arguments.tail, since=since
    )
    in_a_line = dict.fromkeys(output.STREAMS, False)
    for stream, data, moment, is_gap in chunks:
        if is_gap:  # Or the two lines that a gap cuts would be joined into one.
            for each in filter(in_a_line.get, output.STREAMS):
                output.write(output.STREAMS[each], b"\n")
                in_a_line[each] = False
        if arguments.timestamps:
            data = _stamped(data, moment, in_a_line[stream])
        in_a_line[stream] = not data.endswith(b"\n")
        output.write(output.STREAMS[stream], data)


def _stamped(data: bytes, moment: float, in_a_line: bool) -> bytes:
    seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))
    stamp = f"{seconds}.{int(moment % 1 * 1e6):06}Z ".encode()
    return (b"" if in_a_line else stamp) + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]


def events(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `events` command."""
    client, after, follow = Client(settings), arguments.after, not arguments.no_follow
    if after is None:
        after = client.call("last_event") if follow else 0
    for event in client.events(after, follow=follow):
        output.write_line(json.dumps(event) if arguments.json else _describe(event))


def _describe(event: dict[str, Any]) -> str:
    facts = [fact for fact in (event["reason"], event.get("health")) if fact]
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
