"""`start`, `restart`, `pause`, `unpause`, `rename` and `top`."""

from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output
from asynccontainer.cli.display.narration import GroupNarrator, Narrator, Status
from asynccontainer.client.blocking import Client
from asynccontainer.client.environment import pull_environment
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.protocol.frames import new_id


def start(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `start` command."""
    client = Client(settings)
    if arguments.attach or arguments.interactive:
        if len(arguments.refs) > 1:
            raise UsageError("start", "-a and -i join one container; start the others without")
        return _start_attached(client, arguments.refs[0], arguments.interactive, settings)
    code, started, request = 0, [], _request(settings)
    pending = arguments.refs[::-1]
    while pending:  # In order, since that is their order in the queue.
        ref = pending.pop()
        try:
            started.append(client.call("start", ref=ref, **request))
        except Error as error:
            if isinstance(error, NotFoundError) and (members := _members(client, ref)):
                pending += reversed(members)
            else:
                output.complain(str(error))
                code = codes.NOT_RUN
    narrator = Narrator() if len(started) == 1 else GroupNarrator()
    for status in started:
        try:
            if status["state"] not in ("running", "paused"):
                status = client.launched(status["id"], narrator.tell)
        except NotFoundError:
            continue  # It has run, and removed itself.
        narrator.tell(status)
        if status["reason"] == "launch_failed":
            code = code or codes.of_container(status)
    return code


def _members(client: Client, ref: str) -> list[str]:
    """The ids of an array's members. An ambiguous name, like a missing one, has none."""
    try:
        members: list[str] = client.call("expand", refs=[ref]).get(ref, [])
    except NotFoundError:
        return []
    return members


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
    from asynccontainer.cli.targets import Targets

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
    return _call_on_running("pause", arguments.refs, settings)


def unpause(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `unpause` command."""
    return _call_on_running("unpause", arguments.refs, settings)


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


def _call_on_running(method: str, refs: list[str], settings: dict[str, str]) -> int:
    from asynccontainer.cli.targets import Targets

    targets = Targets(settings, refs)
    live = targets.live()
    targets.keep_members({id for id in live if live[id]["state"] in ("running", "paused")})
    return targets.call(method)
