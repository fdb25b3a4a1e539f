"""`exec`: another command in a running container, over a channel to its supervisor."""

import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

from asynccontainer.cli import codes, terminal
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output
from asynccontainer.cli.signals import ExecSignals
from asynccontainer.client.blocking import Client
from asynccontainer.client.waiting import readable
from asynccontainer.errors import Error
from asynccontainer.protocol import exec_channel
from asynccontainer.runtime import protocol

_SINKS = {**output.STREAMS, "terminal": output.STDOUT}


def execute(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `exec` command."""
    request = _request(arguments)
    with Client(settings).call("exec", ref=arguments.ref, request=request) as channel:
        channel.setblocking(True)
        readable(channel.fileno())
        last = exec_channel.hear(channel)
        if last["kind"] == "started" and arguments.detach:
            if not last.get("detached"):
                raise Error(
                    "cannot detach, as an earlier release started this container; the command "
                    "was killed\nRestart the container, or use sh -c 'COMMAND &'."
                )
            return 0
        if last["kind"] == "started":
            ExecSignals(channel)
            last = _relay(channel, exec_channel.streams(last), arguments.interactive)
    outcome = exec_channel.outcome(last)
    if outcome["reason"] == "timeout":
        output.note(f"the command was killed at its timeout of {arguments.timeout}")
    elif outcome["message"]:
        output.complain(str(outcome["message"]))
    return codes.of_container(outcome)


def _request(arguments: SimpleNamespace) -> dict[str, object]:
    words = arguments.words[arguments.words[:1] == ["--"] :]
    if not words:
        raise UsageError("exec", "name a command, as in 'asynccontainer exec -it ID sh'")
    env = {}
    for name, equals, value in (each.partition("=") for each in arguments.env):
        if equals or name in os.environ:
            env[name] = value if equals else os.environ[name]
    return {
        "command": words,
        "env": env,
        "user": arguments.user,
        "workdir": arguments.workdir,
        "timeout": arguments.timeout,
        "stdin": arguments.interactive and not arguments.detach,
        "tty": arguments.tty,
        "window": terminal.window() if arguments.tty else None,
    } | ({"detach": True} if arguments.detach else {})


def _relay(channel: socket.socket, streams: dict[str, int], interactive: bool) -> protocol.Message:
    sinks = {fd: _SINKS[name] for name, fd in streams.items() if name in _SINKS}
    watched = {channel.fileno(), *sinks}
    for fd in sinks:
        os.set_blocking(fd, False)
    with ExitStack() as stack:
        if (target := streams.get("terminal", streams.get("stdin"))) is not None:
            stack.enter_context(terminal.Keyboard(target, interactive=interactive))
        while channel.fileno() not in (ready := readable(*watched)):
            for fd in ready:
                if _copy(fd, sinks[fd], exec_channel.READ_SIZE) == 0:
                    watched.remove(fd)
        last = exec_channel.hear(channel)
        for fd, left in [(fd, exec_channel.left_in(fd)) for fd in sinks]:
            while left and (count := _copy(fd, sinks[fd], left)):
                left -= count
    return last


def _copy(source: int, sink: int, most: int) -> int | None:
    """The bytes copied: 0 at the end, and None if there are none just now."""
    try:
        data = os.read(source, most)
    except BlockingIOError:
        return None
    except OSError:
        return 0  # How a terminal says that it has been closed.
    output.write(sink, data)
    return len(data)
