"""Exec channels: sockets from a caller straight to a supervisor, which outlast the engine."""

import marshal
import os
import socket
from collections.abc import Sequence

import anyio
import msgspec

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import Error
from asynccontainer.linux.descriptors import memfd_create
from asynccontainer.runtime import protocol
from asynccontainer.runtime.plan import DEFAULT_WINDOW
from asynccontainer.spec.execs import ExecRequest
from asynccontainer.status import State

_PASSING = (State.PREPARING, State.ISOLATING)
_PATIENCE_SECONDS, _RETRY_SECONDS = 10, 0.005
# An adopted supervisor may run an earlier Python than ours.
_MARSHAL_VERSION = 4


async def open_exec(container: ManagedContainer, request: ExecRequest) -> socket.socket:
    """A channel to a new process in the running container."""
    terminal = (request.window or DEFAULT_WINDOW) if request.tty else None
    file = memfd_create("exec")
    try:
        fields = msgspec.structs.asdict(request) | {"terminal": terminal}
        os.write(file, marshal.dumps(fields, _MARSHAL_VERSION))
        return await _open_channel(
            container,
            "exec",
            [file],
            user=request.user,
            timeout=request.timeout,
            detach=request.detach,
        )
    finally:
        os.close(file)


async def open_input(container: ManagedContainer, once: bool) -> socket.socket:
    """A channel to the command's standard input. With `once`, closing it ends that input."""
    if not container.record.spec.stdin and not container.record.spec.tty:
        raise Error(f'{container.record.name} takes no input; launch it with -i, or "stdin": true')
    channel = await _open_channel(container, "input", once=once)
    container.record.input_given |= once
    return channel


async def _open_channel(
    container: ManagedContainer, kind: str, descriptors: Sequence[int] = (), **fields: object
) -> socket.socket:
    await container.until(lambda: container.state not in _PASSING)
    # Input can wait in its pipe, but no command may start in a paused container.
    states = (State.RUNNING, State.PAUSED) if kind == "input" else (State.RUNNING,)
    ours, theirs = protocol.pair()
    with ours, theirs, anyio.move_on_after(_PATIENCE_SECONDS):
        while (supervisor := container.supervisor) and container.state in states:
            if supervisor.tell(kind, [theirs.fileno(), *descriptors], **fields):
                return socket.socket(fileno=ours.detach())
            await anyio.sleep(_RETRY_SECONDS)  # A burst of calls has filled its socket.
        if container.state is State.PAUSED:
            raise Error(f"{container.record.name} is paused; unpause it first")
        raise Error(f"{container.record.name} is {container.state}, not running")
    raise Error(f"the supervisor of {container.record.name} does not answer")
