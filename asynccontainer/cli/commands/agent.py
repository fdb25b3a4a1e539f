"""`agent`: run it, check its settings, stop it, or print its systemd unit."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from types import SimpleNamespace

import asynccontainer
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output, table, views
from asynccontainer.client.blocking import Client
from asynccontainer.settings import sources
from asynccontainer.settings.places import SHARED_SOCKET


def agent(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `agent` command."""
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
        from asynccontainer.agent.main import run_agent

        run_agent(settings, _say_ready)


def _say_ready() -> None:
    with suppress(OSError):  # An agent has work to do even if nobody reads its output.
        output.write_line("ready")


def _stop(settings: dict[str, str]) -> None:
    if not Client(settings).stop_agent():
        output.note("no agent is running")


def _print_unit(settings: dict[str, str]) -> None:
    from asynccontainer.settings.saved import ResolvedSettings

    added = _sharing(ResolvedSettings(settings).values)
    resolved = ResolvedSettings(settings | added)
    with resolved.naming_saved():
        resolved.settings()
    saved = resolved.saved.updated(settings)
    stated = {name: text for name, text in saved.flags.items() if name in resolved.values}
    if saved.configs:  # The file is named, not copied, so that a restart reads its changes.
        stated["config"] = saved.configs[-1]
    if "state_dir" in settings:
        stated = {"state_dir": resolved.state_dir} | stated
    output.write(output.STDOUT, _unit_text(stated, added, resolved.state_dir).encode())


def _check(settings: dict[str, str], as_json: bool) -> None:
    import asyncio

    from asynccontainer.agent.daemon import sockets_of
    from asynccontainer.engine.survey import survey
    from asynccontainer.settings.saved import ResolvedSettings

    resolved = ResolvedSettings(settings)
    with resolved.naming_saved():
        parsed = resolved.settings()
        sockets_of(parsed)
        found = asyncio.run(survey(parsed))
    gpus = found["gpus"]
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
    whole = {"cpus": found["cpus"], "memory": found["memory"], "gpus": uuids}
    offers = {"native": {**whole, "message": None}}
    if "docker" in parsed._explicit:  # Asking may start dockerd, which may be unwanted.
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


# No RuntimeDirectory: systemd would empty it at a stop, and the GPU leases are in there.
_UNIT = """\
# Save as {directory}/asynccontainer.service, then run:
#   {systemctl} daemon-reload && {systemctl} enable --now asynccontainer

[Unit]
Description=asynccontainer agent
{order}
[Service]
Type=notify
{before}ExecStart={command}
ExecReload=/bin/kill -HUP $MAINPID
{environment}SyslogIdentifier=asynccontainer
Restart=on-failure
# Containers outlive the agent, even where they have no scope of their own.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy={target}
"""
# Pulls go on at once, the program may lie on NFS, and the pool is read from the driver.
_SYSTEM_ORDER = """\
Wants=network-online.target
After=network-online.target remote-fs.target nvidia-persistenced.service
"""
_GROUP = "asynccontainer"
_MAKE_GROUP = f"""\
# The members of this group may use the agent.
ExecStartPre=-/usr/sbin/groupadd --system --force {_GROUP}
"""
# systemd refuses these in a program's path, or reads a dollar there in two ways.
_NOT_IN_A_PROGRAM = frozenset("\"'\\$")


def _sharing(settings: dict[str, str]) -> dict[str, str]:
    """What root's unit adds to the settings, unless they name a socket of their own."""
    if os.geteuid() != 0 or "socket" in settings:
        return {}
    return {"socket": SHARED_SOCKET} | (
        {} if "socket_group" in settings else {"socket_group": _GROUP}
    )


def _unit_text(stated: dict[str, str], added: dict[str, str], state_dir: str) -> str:
    """A system unit for root, and a user unit for anyone else."""
    program, variables = _installation()
    flags = [f"{sources.flag(name)}={text}" for name, text in (stated | added).items()]
    if os.geteuid() == 0:
        directory, systemctl, target = "/etc/systemd/system", "systemctl", "multi-user.target"
        order = _SYSTEM_ORDER + _mount_requirement(state_dir)
    else:
        directory, systemctl, target = (
            "~/.config/systemd/user",
            "systemctl --user",
            "default.target",
        )
        order = ""
        # The default state directory must be the one that the user's commands find.
        if home := os.environ.get("XDG_STATE_HOME"):
            variables.append(f"XDG_STATE_HOME={home}")
    return _UNIT.format(
        directory=directory,
        systemctl=systemctl,
        order=order,
        before=_MAKE_GROUP if "socket_group" in added else "",
        command=_command_line([*program, "agent", *flags]),
        environment="".join(f"Environment={_quote(each)}\n" for each in variables),
        target=target,
    )


def _installation() -> tuple[list[str], list[str]]:
    """The words that start this very program, and the environment that it needs."""
    if os.path.basename(sys.argv[0]) == "asynccontainer":
        return [os.path.abspath(sys.argv[0])], []
    home = os.path.abspath(os.path.join(asynccontainer.__file__, "../.."))
    is_installed = home.endswith(("/site-packages", "/dist-packages"))
    variables = [] if is_installed else [f"PYTHONPATH={home}"]
    return [sys.executable, "-P", "-m", "asynccontainer"], variables


def _command_line(words: list[str]) -> str:
    if _NOT_IN_A_PROGRAM.intersection(words[0]) or not words[0].isprintable():
        words = ["/bin/sh", "-c", 'exec "$0" "$@"', *words]
    return " ".join(_quote(word.replace("$", "$$")) for word in words)


def _mount_requirement(path: str) -> str:
    """The line that keeps the agent from starting on a directory that a late mount then hides."""
    # This directive has no escape for the unprintable.
    return f"RequiresMountsFor={_quote(path)}\n" if path.isprintable() else ""


def _quote(word: str) -> str:
    """The word, quoted as systemd.syntax(7) reads it, with no specifier left to expand."""
    if re.fullmatch(r"[\w/.,:=@+-]+", word, re.ASCII):
        return word
    return '"' + "".join(map(_escape, word)) + '"'


def _escape(character: str) -> str:
    if not character.isprintable():
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
    return {"%": "%%", '"': '\\"', "\\": "\\\\"}.get(character, character)
