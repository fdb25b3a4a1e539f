"""`launch`, `attach` and `wait`: following a container to its end, and exiting with its code."""

from __future__ import annotations

import json
import os
from types import SimpleNamespace

from asynccontainer.cli import codes, output
from asynccontainer.cli.commands import UsageError
from asynccontainer.cli.interrupts import ContainerSignals, Detached
from asynccontainer.cli.specs import Source
from asynccontainer.client.blocking import Client
from asynccontainer.errors import NotFoundError, SpecError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import ExitStack
    from typing import Any

    from asynccontainer.cli.progress import Progress

    Status = dict[str, Any]

# In the others, a message is left over from the last state or is about to be final.
_TOLD_STATES = ("provisioning", "queued", "running", "terminated")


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
            from asynccontainer.cli.progress import Progress

            self._progress = self._progress or Progress(status["image"])
            self._progress.update(status["progress"])
        elif self._progress and status["state"] != "provisioning":
            if status["started"] or status["state"] not in ("destroying", "terminated"):
                self._progress.complete()
            self._progress = None

    def tell(self, status: Status) -> None:
        self._follow_pull(status)
        if status["state"] not in _TOLD_STATES:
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
    if arguments.json and not arguments.detach:
        raise UsageError("launch", "--json needs -d, since the output is otherwise the container's")
    if arguments.spec == "-" and arguments.interactive and not arguments.detach:
        raise UsageError("launch", "standard input cannot hold both the spec and the input for -i")
    source = Source(arguments.spec)
    raw, origin = source.raw, source.origin
    if source.is_job_file():
        conversion, _ = source.convert()
        specs = [conversion.spec(number + 1) for number in range(conversion.job.instances)]
        if len(specs) != 1:
            from asynccontainer.cli.instances import launch_instances

            return launch_instances(specs, source, arguments, settings)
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


def _refuse_early(source: Source) -> None:
    """A bad spec starts no agent, unless the error is to list the agent's pool."""
    from asynccontainer.spec.gpus import SEE_POOL

    try:
        source.decode()
    except SpecError as error:
        if SEE_POOL not in str(error):
            raise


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
    """Run a spec file's bytes, whose paths start at `base`, and which errors call `origin`."""
    client = Client(settings)
    signals = ContainerSignals(settings)
    options: dict[str, object] = {"attached": not detach, "stdin": interactive, "tty": tty}
    if tty:
        from asynccontainer.cli.terminals import window

        options["window"] = window()
    lifetime = "removed" if rm else "kept"
    id = client.submit(raw, base, origin, name=name, lifetime=lifetime, **options)["id"]
    signals.aim_at(id)
    narrator = Narrator(signals)
    if detach:
        status = client.launched(id, narrator.tell)
        narrator.tell(status)
        if not signals.received and (status["state"] != "terminated" or status["started"]):
            return _detach(status, as_json)
    joins = not detach and (interactive or tty)
    final = _stream(client, id, narrator, joins=joins, interactive=interactive, once=interactive)
    if final is None:
        return 0
    if rm:
        _remove(client, id)
    return codes.of_container(final, signals.code_if_not_run)


def attach(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    client, ref, signals = Client(settings), arguments.ref, None
    if arguments.sig_proxy:
        ref = client.call("status", ref=ref)["id"]
        signals = ContainerSignals(settings)
        signals.aim_at(ref)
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
    narrator = Narrator()
    for status in Client(settings).changes(arguments.ref):
        narrator.tell(status)
    if arguments.json:
        output.write_json(status)
    return codes.of_container(status)


def _detach(status: Status, as_json: bool) -> int:
    if as_json:
        output.write_json(status)
    else:
        output.write_line(status["id"])
    return 0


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
    """The final status, or None after the detach keys. It `joins` the input once that exists."""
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
                    from contextlib import ExitStack

                    from asynccontainer.cli.inputs import join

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
    try:
        client.call("remove", ref=id)
    except NotFoundError:
        return  # Somebody else was quicker.
