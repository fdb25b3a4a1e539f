"""`logs` and `events`: a container's output, and the changes of containers' states."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.args.times import parse_time
from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client

_LONGEST_TIMER_SECONDS = 1 << 30


def logs(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `logs` command."""
    since = None if arguments.since is None else parse_time(arguments.since, "logs", "--since")
    until = None if arguments.until is None else parse_time(arguments.until, "logs", "--until")
    request = {"ref": arguments.ref, "tail": arguments.tail, "since": since}
    if until is not None and arguments.follow:
        chunks = _follow_until(Client(settings), request, until)
    else:
        chunks = Client(settings).stream("logs", follow=arguments.follow, **request)
    in_a_line = dict.fromkeys(output.STREAMS, False)
    for stream, data, moment, _offset, is_gap in chunks:
        if until is not None and moment > until:
            break
        if is_gap:  # Or the two lines that a gap cuts would be joined into one.
            for each in filter(in_a_line.get, output.STREAMS):
                output.write(output.STREAMS[each], b"\n")
                in_a_line[each] = False
        if arguments.timestamps:
            data = _stamped(data, moment, in_a_line[stream])
        in_a_line[stream] = not data.endswith(b"\n")
        output.write(output.STREAMS[stream], data)


class _Deadline(BaseException):
    """The time of --until has come, while the command waited for output."""


def _follow_until(client: Client, request: dict[str, Any], until: float) -> Iterator[Any]:
    """Follow until that time, though the container be silent, and then read what is left."""

    def interrupt(*_: object) -> None:
        raise _Deadline

    signal.signal(signal.SIGALRM, interrupt)
    chunks = client.stream("logs", follow=True, **request)
    with suppress(_Deadline):
        while (left := until - time.time()) > 0:
            signal.setitimer(signal.ITIMER_REAL, min(max(left, 1e-3), _LONGEST_TIMER_SECONDS))
            try:
                chunk = next(chunks, None)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if chunk is None:
                return
            request = request | {"offset": chunk[3], "tail": None}
            yield chunk
    del chunks  # Or the container would wait for this reader.
    yield from client.stream("logs", follow=False, **request)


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
