"""The standard input of a container's own command, for `launch`, `run` and `attach`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from asynccontainer.cli.terminals import Keyboard
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error
from asynccontainer.protocol import exec_channel


def join(
    client: Client, id: str, *, interactive: bool, once: bool
) -> AbstractContextManager[object]:
    """With `once`, the end of our input is the end of the container's."""
    try:
        with client.call("input", ref=id, once=once) as line:
            line.setblocking(True)
            answer = exec_channel.hear(line)
    except Error:
        if once and client.call("status", ref=id)["state"] == "running":
            raise
        return nullcontext()
    if not answer["descriptors"]:
        return nullcontext()  # It has just ended, or takes no input.
    return Keyboard(answer["descriptors"][0], interactive=interactive, once=once, detachable=True)
