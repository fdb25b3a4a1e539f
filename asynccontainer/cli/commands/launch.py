"""`launch`, `attach` and `wait`: following a container to its end, and exiting with its code."""

import json
import os
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.commands.validate import SpecInput
from asynccontainer.cli.display import output
from asynccontainer.cli.display.progress import Progress
from asynccontainer.cli.signals import ContainerSignals, Detached
from asynccontainer.client.blocking import Client
from asynccontainer.client.waiting import readable
from asynccontainer.errors import Error, GpuShareError, NotFoundError

Status = dict[str, Any]

# Instances' output is written in whole lines, up to this length.
_LONGEST_LINE = 1 << 16
# In other states, a message is left over from the last state or is about to be final.
_REPORTED_STATES = ("provisioning", "queued", "running", "terminated")


class Narrator:
    """Shows a container's pull, and says what it waits for and why it ended, each thing once."""

    def __init__(self, signals: ContainerSignals | None = None) -> None:
        self._signals = signals
        self._said: set[str] = set()
        self._progress: Progress | None = None

    def _follow_pull(self, status: Status) -> None:
        if self._signals and self._signals.received:
            return  # Bars would be drawn over what Ctrl-C has printed.
        if status["progress"]:
            self._progress = self._progress or Progress(status["image"])
            self._progress.update(status["progress"])
        elif self._progress and status["state"] != "provisioning":
            if status["started"] or status["state"] not in ("destroying", "terminated"):
                self._progress.complete()
            self._progress = None

    def tell(self, status: Status) -> None:
        """Say what is new in `status`."""
        self._follow_pull(status)
        if status["state"] not in _REPORTED_STATES:
            return
        message = status["message"]
        if not message and status["reason"] == "stopped" and status["exit_code"] is None:
            message = f"{status['name']} was stopped before it ran"
        # A warning may have been part of an earlier message.
        is_warning = status["state"] == "running"
        if message and not any(
            message in earlier if is_warning else message == earlier for earlier in self._said
        ):
            self._said.add(message)
            output.note(f"queued: {message}" if status["state"] == "queued" else message)


def launch(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `launch` command."""
    if arguments.json and not arguments.detach:
        raise UsageError("launch", "--json needs -d, since the output is otherwise the container's")
    if arguments.spec == "-" and arguments.interactive and not arguments.detach:
        raise UsageError("launch", "standard input cannot hold both the spec and the input for -i")
    source = SpecInput(arguments.spec)
    raw, origin = source.raw, source.origin
    if source.is_job_file():
        conversion, _ = source.convert()
        specs = [conversion.spec(number + 1) for number in range(conversion.job.instances)]
        if len(specs) != 1:
            return _launch_instances(specs, source, arguments, settings)
        raw, origin = json.dumps(specs[0]).encode(), f"the spec made from {origin}"
    else:
        Client(settings).start_unless(lambda: _refuse_early(source))
    return launch_spec(
        raw,
        settings,
        base=source.base,
        origin=origin,
        name=arguments.name,
        detach=arguments.detach,
        rm=arguments.rm,
        interactive=arguments.interactive,
        tty=arguments.tty,
        as_json=arguments.json,
    )


def _refuse_early(source: SpecInput) -> None:
    """Refuse a bad spec before an agent starts, unless the error needs the agent's GPU pool."""
    with suppress(GpuShareError):
        source.decode()


def launch_spec(
    raw: bytes,
    settings: dict[str, str],
    *,
    base: str,
    origin: str,
    name: str | None = None,
    detach: bool = False,
    rm: bool = False,
    interactive: bool = False,
    tty: bool = False,
    as_json: bool = False,
) -> int:
    """Launch the spec in `raw`. Relative paths start at `base`; errors name the file `origin`."""
    client = Client(settings)
    signals = ContainerSignals(settings)
    options: dict[str, object] = {"attached": not detach, "stdin": interactive, "tty": tty}
    if tty:
        from asynccontainer.cli.terminal import window

        options["window"] = window()
    lifetime = "removed" if rm else "kept"
    id = client.submit(raw, base, origin, name=name, lifetime=lifetime, **options)["id"]
    signals.add(id)
    narrator = Narrator(signals)
    if detach:
        status = client.launched(id, narrator.tell)
        narrator.tell(status)
        if not signals.received and (status["state"] != "terminated" or status["started"]):
            if as_json:
                output.write_json(status)
            else:
                output.write_line(id)
            return 0
    joins = not detach and (interactive or tty)
    final = _stream(client, id, narrator, joins=joins, interactive=interactive, once=interactive)
    if final is None:
        return 0
    if rm:
        _remove(client, id)
    return codes.of_container(final, signals.code_if_not_run)


def attach(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `attach` command."""
    client, ref, signals = Client(settings), arguments.ref, None
    if arguments.sig_proxy:
        ref = client.call("status", ref=ref)["id"]
        signals = ContainerSignals(settings)
        signals.add(ref)
    final = _stream(
        client,
        ref,
        Narrator(signals),
        joins=True,
        interactive=not arguments.no_stdin,
        once=False,
        tail=1 if os.isatty(output.STDOUT) else 0,  # A person needs to see the prompt.
    )
    if final is None:
        return 0
    return codes.of_container(final, signals.code_if_not_run if signals else codes.NOT_RUN)


def wait(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `wait` command."""
    narrator = Narrator()
    for status in Client(settings).changes(arguments.ref):
        narrator.tell(status)
    if arguments.json:
        output.write_json(status)
    return codes.of_container(status)


def _stream(
    client: Client,
    ref: str,
    narrator: Narrator,
    *,
    joins: bool,
    interactive: bool,
    once: bool,
    tail: int | None = None,
) -> Status | None:
    """Relay output, and input too if `joins`. Gives the final status, or None on detaching."""
    status: Status = {}
    keyboard: ExitStack | None = None
    try:
        try:
            for kind, content in client.attach(ref, tail=tail):
                if isinstance(content, bytes):
                    output.write(output.STREAMS[kind], content)
                    continue
                status = content
                if keyboard and status["state"] == "terminated":
                    keyboard.close()
                narrator.tell(status)
                if joins and not keyboard and status["state"] == "running":
                    from asynccontainer.cli.terminal import join

                    keyboard = ExitStack()
                    joined = join(client, status["id"], interactive=interactive, once=once)
                    keyboard.enter_context(joined)
        finally:
            if keyboard:
                keyboard.close()
    except Detached:
        output.write(output.STDERR, b"\n")
        output.note(f"detached; 'asynccontainer attach {status['name']}' returns")
        return None
    return status


def _remove(client: Client, id: str) -> None:
    with suppress(NotFoundError):  # Another client has removed it already.
        client.call("remove", ref=id)


def _launch_instances(
    specs: list[dict[str, Any]],
    source: SpecInput,
    arguments: SimpleNamespace,
    settings: dict[str, str],
) -> int:
    """Launch a Marathon app's instances. Gives the code of the first, by number, that fails."""
    if not specs:
        output.note('"instances" is 0, so there is nothing to launch')
        if arguments.json:
            output.write_json([])
        return 0
    if not arguments.detach and (arguments.interactive or arguments.tty):
        raise UsageError("launch", f"-i and -t cannot join {len(specs)} instances; add -d")
    from asynccontainer.linux.descriptors import allow_most_open_files, open_files_limit

    allow_most_open_files()  # Following an instance takes one descriptor.
    signals = ContainerSignals(settings)
    clients = _submit(specs, source, arguments, settings, signals)
    if len(clients) < len(specs):
        return signals.code_if_not_run
    if arguments.detach:
        said: set[str] = set()
        statuses = [
            client.launched(id, partial(_note_instance, said)) for id, client in clients.items()
        ]
        finals = [
            each for each in statuses if each["state"] == "terminated" and not each["started"]
        ]
        for status in statuses:
            _note_instance(said, status)
        if arguments.json:
            output.write_json(statuses)
        else:
            output.write_line("\n".join(clients))
    else:
        # An agent that we started has our limit too, and needs the rest for the containers.
        finals = _stream_all(clients, threads=open_files_limit() // 4)
    if arguments.rm:
        for final in finals:
            _remove(clients[final["id"]], final["id"])
    unknown = signals.code_if_not_run
    return next(filter(None, (codes.of_container(final, unknown) for final in finals)), 0)


def _submit(
    specs: list[dict[str, Any]],
    source: SpecInput,
    arguments: SimpleNamespace,
    settings: dict[str, str],
    signals: ContainerSignals,
) -> dict[str, Client]:
    """Submit all instances, or none. Each gets its own client, since a client serves one thread."""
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
            signals.add(status["id"])
    except BaseException:
        _withdraw(clients)
        raise
    return clients


def _withdraw(clients: dict[str, Client]) -> None:
    """Remove the instances. Queued ones are cancelled first, or they would start meanwhile."""
    if clients:
        with suppress(Error, OSError):
            next(iter(clients.values())).call("cancel", refs=list(clients))
    for id, client in clients.items():
        with suppress(Error, OSError):
            client.call("remove", ref=id, force=True)


def _stream_all(clients: dict[str, Client], threads: int) -> list[Status]:
    lock = Lock()
    outcomes: SimpleQueue[Status | Exception] = SimpleQueue()
    ended = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)  # Unlike a queue, it can be polled.

    ids = iter(clients)

    def follow() -> None:
        for id in ids:
            try:
                outcomes.put(_stream_lines(clients[id], id, lock))
            except Exception as error:
                outcomes.put(error)
            os.eventfd_write(ended, 1)

    for _ in range(min(len(clients), threads)):
        Thread(target=follow, daemon=True).start()
    finals = {}
    for _ in clients:
        readable(ended)
        os.eventfd_read(ended)
        if isinstance(outcome := outcomes.get(), Exception):
            raise outcome
        finals[outcome["id"]] = outcome
    return [finals[id] for id in clients]


def _stream_lines(client: Client, id: str, lock: Lock) -> Status:
    """Relay one instance's output in whole lines, which on a terminal begin with its name."""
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
            end = len(data) if len(data) - end > _LONGEST_LINE else end
            write(kind, data[:end])
            held[kind] = data[end:]
            continue
        status = content
        if status["state"] != "terminated":
            with lock:
                _note_instance(said, status)
    for stream, rest in held.items():
        write(stream, rest and rest + b"\n")
    with lock:
        _note_instance(said, status)
    return status


def _note_instance(said: set[str], status: Status) -> None:
    name, state, message = status["name"], status["state"], status["message"]
    if state == "terminated" and not message and status["exit_code"]:
        message = f"exit code {status['exit_code']}"
    line = f"{name} is queued: {message}" if state == "queued" else f"{name}: {message}"
    if message and state in _REPORTED_STATES and line not in said:
        said.add(line)
        output.note(line)
