"""`start`, `restart`, `pause`, `unpause`, `rename` and `top`."""

from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output
from asynccontainer.cli.display.narration import GroupNarrator, Narrator, Status
from asynccontainer.cli.targets import Targets
from asynccontainer.client.blocking import Client
from asynccontainer.client.environment import pull_environment
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.protocol.frames import new_id


def start(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `start` command."""
    targets = Targets(settings, arguments.refs)
    client, request = targets.client, _request(settings)
    if arguments.attach or arguments.interactive:
        if len(targets.refs) > 1:
            raise UsageError("start", "-a and -i join one container; start the others without")
        return _start_attached(client, targets.refs[0], arguments.interactive, settings)
    code, started = 0, []
    for ref in targets.refs:  # In order, since that is their order in the queue.
        try:
            started.append(client.call("start", ref=ref, **request))
        except Error as error:
            output.complain(str(error))
            code = codes.NOT_RUN
    narrator = Narrator() if len(started) == 1 else GroupNarrator()
    for status in started:
        try:
            status = client.launched(status["id"], narrator.tell)
        except NotFoundError:
            continue  # It has run, and removed itself.
        narrator.tell(status)
        if status["reason"] == "launch_failed":
            code = code or codes.of_container(status)
    return code


def _start_attached(client: Client, ref: str, interactive: bool, settings: dict[str, str]) -> int:
    from asynccontainer.cli.commands.launch import relay
    from asynccontainer.cli.signals import ContainerSignals

    before: Status = client.call("status", ref=ref)
    id, has_terminal, request = before["id"], before["spec"].get("tty"), _request(settings)
    if interactive and not (has_terminal or before["spec"].get("stdin")):
        raise Error(f'{before["name"]} takes no input; create it with -i, or "stdin": true')
    if has_terminal:
        from asynccontainer.cli.terminal import window

        request["window"] = window()
    signals = ContainerSignals(settings)
    client.call("start", ref=id, attached=True, **request)
    signals.add(id)
    is_running = before["state"] in ("running", "paused")
    final = relay(
        client,
        id,
        Narrator(lambda: signals.received),
        joins=interactive or bool(has_terminal),
        interactive=interactive,
        once=interactive and not is_running,
        tail=0 if is_running else None,
        from_start=True,
    )
    return 0 if final is None else codes.of_container(final, signals.code_if_not_run)


def restart(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `restart` command."""
    targets, narrator, failed = Targets(settings, arguments.refs), GroupNarrator(), []

    def tell(status: Status) -> None:
        narrator.tell(status)
        if status["reason"] == "launch_failed":
            failed.append(status)

    request: dict[str, Any] = _request(settings) | {"grace": arguments.grace}
    code = targets.call("restart", at_once=True, tell=tell, **request)
    return code or (codes.FAILED if failed else 0)


def pause(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `pause` command."""
    return _call_on_running("pause", Targets(settings, arguments.refs))


def unpause(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `unpause` command."""
    return _call_on_running("unpause", Targets(settings, arguments.refs))


def rename(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `rename` command."""
    Narrator().tell_of_namesake(
        Client(settings).call("rename", ref=arguments.ref, name=arguments.name)
    )


def top(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `top` command."""
    from asynccontainer.cli.display import table, views

    processes = Client(settings).call("top", ref=arguments.ref)
    if arguments.json:
        output.write_json(processes)
        return
    rows: list[list[table.Cell]] = [
        [
            *(str(each["pid"]), str(each["ppid"]), each["user"], views.age(each["started"])),
            *(f"{each['cpu_seconds']:.1f}s", table.size(each["memory"])),
            output.printable(output.one_line(" ".join(each["command"]))),
        ]
        for each in processes
    ]
    table.show(["PID", "PPID", "USER", "AGE", "CPU", "MEMORY", "COMMAND"], rows)


def _request(settings: dict[str, str]) -> dict[str, object]:
    return {"id": new_id(), "environment": pull_environment(settings)}


def _call_on_running(method: str, targets: Targets) -> int:
    live = targets.live()
    targets.keep_members({id for id in live if live[id]["state"] in ("running", "paused")})
    return targets.call(method)
