"""`launch` of a Marathon app with no instance, or with several."""

import json
import os
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes, output
from asynccontainer.cli.commands import UsageError
from asynccontainer.cli.interrupts import ContainerSignals
from asynccontainer.cli.specs import Source
from asynccontainer.client.blocking import Client
from asynccontainer.client.waiting import readable
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.linux.descriptors import open_files_limit
from asynccontainer.linux.process import allow_most_open_files

Status = dict[str, Any]

_LONGEST_HELD = 1 << 16


def launch_instances(
    specs: list[dict[str, Any]],
    source: Source,
    arguments: SimpleNamespace,
    settings: dict[str, str],
) -> int:
    """Exits with the code of the first instance, by number, that fails."""
    if not specs:
        output.note('"instances" is 0, so there is nothing to launch')
        if arguments.json:
            output.write_json([])
        return 0
    if not arguments.detach and (arguments.interactive or arguments.tty):
        raise UsageError("launch", f"-i and -t cannot join {len(specs)} instances; add -d")
    allow_most_open_files()  # Each instance that is followed takes one.
    signals = ContainerSignals(settings)
    clients = _submit(specs, source, arguments, settings, signals)
    if len(clients) < len(specs):
        return signals.code_if_not_run
    if arguments.detach:
        said: set[str] = set()
        statuses = [client.launched(id, partial(_tell, said)) for id, client in clients.items()]
        finals = [
            each for each in statuses if each["state"] == "terminated" and not each["started"]
        ]
        for status in statuses:
            _tell(said, status)
        if arguments.json:
            output.write_json(statuses)
        else:
            output.write_line("\n".join(clients))
    else:
        finals = _stream_all(clients)
    if arguments.rm:
        for final in finals:
            with suppress(NotFoundError):
                clients[final["id"]].call("remove", ref=final["id"])
    unknown = signals.code_if_not_run
    return next(filter(None, (codes.of_container(final, unknown) for final in finals)), 0)


def _submit(
    specs: list[dict[str, Any]],
    source: Source,
    arguments: SimpleNamespace,
    settings: dict[str, str],
    signals: ContainerSignals,
) -> dict[str, Client]:
    """All of them, or none. Each gets a client, which is for one thread."""
    clients: dict[str, Client] = {}
    try:
        for number, spec in enumerate(specs, 1):
            if signals.received:
                _withdraw(clients)
                return {}
            client = Client(settings)
            status = client.submit(
                json.dumps(spec).encode(),
                source.base,
                f"the spec made from {source.origin}",
                name=arguments.name and f"{arguments.name}-{number}",
                lifetime="removed" if arguments.rm else "kept",
                attached=not arguments.detach,
                stdin=arguments.interactive,
                tty=arguments.tty,
            )
            clients[status["id"]] = client
            signals.aim_at(status["id"])
    except BaseException:
        _withdraw(clients)
        raise
    return clients


def _withdraw(clients: dict[str, Client]) -> None:
    """Those that wait are cancelled first, or they would start as the others are removed."""
    if clients:
        with suppress(Error, OSError):
            next(iter(clients.values())).call("cancel", refs=list(clients))
    for id, client in clients.items():
        with suppress(Error, OSError):
            client.call("remove", ref=id, force=True)


def _stream_all(clients: dict[str, Client]) -> list[Status]:
    lock = Lock()
    outcomes: SimpleQueue[Status | Exception] = SimpleQueue()
    ended = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)  # Waiting for this misses no Ctrl-C.

    ids = iter(clients)

    def follow() -> None:
        for id in ids:
            try:
                outcomes.put(_stream(clients[id], id, lock))
            except Exception as error:
                outcomes.put(error)
            os.eventfd_write(ended, 1)

    # An agent that we started has our limit too, and needs the rest for the containers.
    for _ in range(min(len(clients), open_files_limit() // 4)):
        Thread(target=follow, daemon=True).start()
    finals = {}
    for _ in clients:
        readable(ended)
        os.eventfd_read(ended)
        if isinstance(outcome := outcomes.get(), Exception):
            raise outcome
        finals[outcome["id"]] = outcome
    return [finals[id] for id in clients]


def _stream(client: Client, id: str, lock: Lock) -> Status:
    """Whole lines, so that instances do not cut into each other's. A terminal is told whose."""
    status: Status = {}
    said: set[str] = set()
    held = dict.fromkeys(output.STREAMS, b"")

    def write(stream: str, data: bytes) -> None:
        if os.isatty(fd := output.STREAMS[stream]) and status:
            prefix = f"{output.printable(status['name'])} | ".encode()
            data = b"".join(prefix + line for line in data.splitlines(keepends=True))
        with lock:
            output.write(fd, data)

    for kind, content in client.attach(id):
        if isinstance(content, bytes):
            data = held[kind] + content
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
            end = len(data) if len(data) - end > _LONGEST_HELD else end
            write(kind, data[:end])
            held[kind] = data[end:]
            continue
        status = content
        if status["state"] != "terminated":
            with lock:
                _tell(said, status)
    for stream, rest in held.items():
        write(stream, rest and rest + b"\n")
    with lock:
        _tell(said, status)
    return status


def _tell(said: set[str], status: Status) -> None:
    name, state, message = status["name"], status["state"], status["message"]
    if state == "terminated" and not message and status["exit_code"]:
        message = f"exit code {status['exit_code']}"
    line = f"{name} is queued: {message}" if state == "queued" else f"{name}: {message}"
    is_lasting = state in ("provisioning", "queued", "running", "terminated")
    if message and is_lasting and line not in said:
        said.add(line)
        output.note(line)
