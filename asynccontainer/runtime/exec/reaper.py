"""The exec reaper: the process that stays beside an exec's command, inside the container.

It adopts the command's orphans, and so can find every descendant.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from asynccontainer.linux import attributes
from asynccontainer.linux.paths import open_in_root
from asynccontainer.runtime import protocol
from asynccontainer.runtime.init import command
from asynccontainer.runtime.planfile import replace
from asynccontainer.runtime.protocol import Message
from asynccontainer.runtime.steps import Failure, step

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

# From outside the container, it means: kill the command and all that descends from it.
KILL_ALL = signal.SIGUSR1


def main(
    container: LaunchPlan, home: str, connection: socket.socket, request_file: int
) -> NoReturn:
    """Run the requested command, report its start and its end on `connection`, and exit."""
    try:
        with step("start the command"):
            request = protocol.read_marshalled(request_file)
            _run(container, request, home, connection)
    except Failure as failure:
        protocol.send(connection, "failed", text=str(failure), exec_error=failure.exec_error)
    finally:
        os._exit(0)


def _run(container: LaunchPlan, request: Message, home: str, connection: socket.socket) -> None:
    plan = replace(
        container,
        command=request["command"],
        argv0=None,
        base_env={**container.base_env, **request["env"]},
        terminal=request["terminal"],
    )
    attributes.adopt_orphans()
    _enter(request["workdir"] or plan.workdir or "/", is_asked=bool(request["workdir"]))
    children = os.open("/proc/thread-self/children", os.O_RDONLY)
    ends, terminal = command.open_terminal(plan)
    ends = ends or _open_pipes(request["stdin"])
    command.load_filter(plan)
    pid = command.start(plan, home, terminal)
    protocol.send(connection, "started", ends)
    for descriptor in (0, 1, 2, *ends):
        os.close(descriptor)
    protocol.send(connection, "ended", status=_wait_for(pid, children))


def _enter(workdir: str, is_asked: bool) -> None:
    with step(f"enter the working directory {workdir}"):
        try:
            os.fchdir(open_in_root(os.open("/", os.O_PATH), workdir))
        except FileNotFoundError:
            raise Failure(f"the container has no directory {workdir} to work in") from None
        except PermissionError:
            if is_asked:  # Otherwise the nsenter helper has brought us there.
                raise Failure(f"the user may not enter {workdir}") from None


def _open_pipes(with_input: bool) -> list[int]:
    """Give the far ends of standard output, error and, if there is one, input."""
    ends = []
    for number in (1, 2, 0) if with_input else (1, 2):
        far, near = os.pipe() if number else os.pipe()[::-1]
        os.dup2(near, number)
        os.close(near)
        ends.append(far)
    if not with_input:
        with suppress(OSError):  # If the container has removed it, input is closed.
            os.dup2(os.open("/dev/null", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), 0)
            os.set_blocking(0, True)
    return ends


def _wait_for(pid: int, children: int) -> int | None:
    """Give the command's wait status. Orphans that are left then pass to init."""
    wait_status, is_killing = None, False
    while True:
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == pid:
                    wait_status = reaped[1]
        except ChildProcessError:
            return wait_status
        if is_killing:
            if not _kill_children(children):
                return wait_status
        elif wait_status is not None:
            return wait_status
        arrived = signal.sigwaitinfo([signal.SIGCHLD, KILL_ALL])
        if arrived.si_signo == KILL_ALL and not arrived.si_pid:
            is_killing = True
            with suppress(OSError):  # At one stroke, for those that fork faster than we can list.
                os.killpg(pid, signal.SIGKILL)


def _kill_children(children: int) -> bool:
    """Whether any will end. One that changed its user is beyond us, if we lack CAP_KILL."""
    any_hit = False
    for child in os.pread(children, 1 << 16, 0).split(b" ")[:-1]:
        with suppress(OSError):
            os.kill(int(child), signal.SIGKILL)
            any_hit = True
    return any_hit
