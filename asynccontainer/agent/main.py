"""An agent as a process of its own, in the foreground or in the background."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from asynccontainer.agent.daemon import Daemon, Role
from asynccontainer.agent.state_lock import Withdrawn
from asynccontainer.agent.watchdog import RESTARTS_VARIABLE
from asynccontainer.linux.inheritance import raise_soft_limits
from asynccontainer.tasks import open_tasks

_LINGER_SECONDS = 60
_SEND_SECONDS = 5

_log = logging.getLogger(__name__)


def run_agent(explicit: dict[str, str], on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM, SIGINT or `agent stop`. Containers go on."""
    _run(explicit, on_ready)


def run_in_background(
    explicit: dict[str, str],
    on_ready: Callable[[], None],
    gate: int | None = None,
    linger: float = _LINGER_SECONDS,
) -> None:
    """Like `run_agent`, but leave after `linger` seconds without work or clients."""
    _run(explicit, on_ready, gate, linger)


def _run(
    explicit: dict[str, str],
    on_ready: Callable[[], None],
    gate: int | None = None,
    linger: float | None = None,
) -> None:
    """Only a background agent has a `linger`."""
    _prepare_process()
    role = Role.FOREGROUND if linger is None else Role.BACKGROUND
    # The variable leaves the environment, so that no child speaks to systemd in our name.
    systemd = os.environ.pop("NOTIFY_SOCKET", None)
    has_manager = bool(systemd) and role is Role.FOREGROUND
    restarts = int(os.environ.pop(RESTARTS_VARIABLE, 0))

    async def serve() -> bool:
        """True if this process is to become the new release's agent."""
        leaving, hung_up = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, leaving.set)
        daemon = Daemon(explicit, role, leaving, restarts=restarts, has_manager=has_manager)
        async with daemon.serving(gate):
            if systemd and has_manager:
                _notify_ready(systemd)
            on_ready()
            async with open_tasks() as tasks:
                tasks.background(daemon.reload_when(hung_up))
                if linger is not None:
                    tasks.background(daemon.leave_when_unused(linger))
                endings = [tasks.start(each.wait()).outcome for each in (leaving, daemon.outdated)]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        return role is Role.FOREGROUND and not leaving.is_set()

    with suppress(Withdrawn):
        if asyncio.run(serve()):  # The pid stays, for the shell or the service manager.
            environment = os.environ | ({"NOTIFY_SOCKET": systemd} if systemd else {})
            os.execve(sys.executable, sys.orig_argv, environment)


def _prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s asynccontainer[%(process)d]: %(message)s")
    logging.raiseExceptions = False  # The log may be on a full disk.
    raise_soft_limits()  # Each container and each client takes some open files.


def _notify_ready(address: str) -> None:
    is_abstract = address.startswith("@")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_SEND_SECONDS)
            sender.sendto(b"READY=1", "\0" + address[1:] if is_abstract else address)
    except OSError as error:
        _log.warning("cannot report readiness to NOTIFY_SOCKET %r: %s", address, error)
