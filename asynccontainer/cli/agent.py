"""`agent`, `agent --check`, `agent --print-unit` and `agent stop`."""

from __future__ import annotations

import gc
from contextlib import suppress
from types import SimpleNamespace

from asynccontainer.cli import output
from asynccontainer.cli.commands import UsageError


def agent(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    if arguments.check and arguments.action:
        raise UsageError("agent", "give either --check or stop")
    if arguments.print_unit and (arguments.check or arguments.action):
        raise UsageError("agent", "--print-unit goes with neither --check nor stop")
    if arguments.json and not arguments.check:
        raise UsageError("agent", "--json needs --check")
    if arguments.check:
        _check(settings, arguments.json)
    elif arguments.print_unit:
        _print_unit(settings)
    elif arguments.action:
        _stop(settings)
    else:
        gc.disable()  # Imports make no garbage. The agent turns it on again.
        from asynccontainer.agent.main import run_agent

        run_agent(settings, _say_ready)


def _say_ready() -> None:
    with suppress(OSError):  # An agent has work to do even if nobody reads its output.
        output.write_line("ready")


def _stop(settings: dict[str, str]) -> None:
    from asynccontainer.client.blocking import Client

    if not Client(settings).stop_agent():
        output.note("no agent is running")


def _print_unit(settings: dict[str, str]) -> None:
    from asynccontainer.cli import unit
    from asynccontainer.settings.saved import Resolved

    added = unit.sharing(Resolved(settings).values)
    resolved = Resolved(settings | added)
    with resolved.naming_saved():
        resolved.settings()
    saved = resolved.saved.updated(settings)
    stated = {name: text for name, text in saved.flags.items() if name in resolved.values}
    if saved.configs:  # It is named rather than copied, so that a restart takes up changes to it.
        stated["config"] = saved.configs[-1]
    if "state_dir" in settings:
        stated = {"state_dir": resolved.state_dir} | stated
    output.write(output.STDOUT, unit.describe(stated, added, resolved.state_dir).encode())


def _check(settings: dict[str, str], as_json: bool) -> None:
    import asyncio

    from asynccontainer.agent.daemon import sockets_of
    from asynccontainer.cli import table, views
    from asynccontainer.engine.survey import survey
    from asynccontainer.settings import sources
    from asynccontainer.settings.saved import Resolved

    resolved = Resolved(settings)
    with resolved.naming_saved():
        parsed = resolved.settings()
        sockets_of(parsed)
        found = asyncio.run(survey(parsed))
    gpus = found["gpus"]
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
    whole = {"cpus": found["cpus"], "memory": found["memory"], "gpus": uuids}
    offers = {"native": {**whole, "message": None}}
    if "docker" in parsed.explicit:  # Asking may start a daemon that nobody wants.
        from asynccontainer.backends.docker.readings import offer

        offers["docker"] = asyncio.run(offer(parsed, uuids))
    if as_json:
        output.write_json({**whole, "containerizers": offers})
        return
    output.write_line(f"cpus    {found['cpus']:g}")
    output.write_line(f"memory  {table.size(found['memory'])}")
    output.write_line(f"gpus    {len(gpus)}")
    for gpu in gpus:
        output.write_line(f"  {output.printable(views.describe_gpu(gpu))}")
    if "docker" in offers:
        output.write_line(f"docker  {output.printable(views.describe_offer(offers['docker']))}")
    for name, text in resolved.values.items():
        if resolved.origins[name].source != "given":
            output.write_line(f"saved   {sources.flag(name)}={output.printable(text)}")
