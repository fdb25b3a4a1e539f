"""The init shim: it starts a Docker container, and lives until Docker says that it has ended."""

import errno
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from asynccontainer.linux.descriptors import pidfd_open, signalfd
from asynccontainer.runtime import protocol
from asynccontainer.runtime.docker import calls
from asynccontainer.runtime.docker.calls import Docker, NoSuchContainer
from asynccontainer.runtime.steps import Failure

_START_SECONDS = 120
_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1
_HOSTS_FAULTS = (
    os.strerror(errno.ENOSPC).lower(),
    os.strerror(errno.EADDRINUSE).lower(),
    "port is already allocated",
)
# With these, Docker blames the command, whose name its error quotes.
_COMMANDS_CODES = (126, 127)


class InitShim:
    """One run of a Docker container. It speaks to the supervisor as init does."""

    def __init__(
        self, docker: Docker, config: Mapping[str, Any], supervisor: socket.socket
    ) -> None:
        self._docker = docker
        self._config = config
        self._supervisor = supervisor
        self._streams = (0, 1, 2)
        # An engine that cannot reach the supervisor sends this to us.
        self._terminations = signalfd(signal.SIGTERM)
        self._sources = [supervisor.fileno(), self._terminations]
        self._unsent: list[int] = []
        self._sent: set[int] = set()

    def run(self) -> None:
        """Wait for `start`, run the container, and report its wait status."""
        masters = []
        if window := self._config["terminal"]:
            master, slave = calls.open_terminal(window)
            masters, self._streams = [master], (slave, slave, slave)
        protocol.send(self._supervisor, "parked", masters)
        message = protocol.receive(self._supervisor)
        if not message or message["kind"] != "start":
            return
        client, pid = self._start()
        pidfds = []
        with suppress(OSError):  # It may have ended, or run on another host.
            pidfds.append(pidfd_open(pid))
        protocol.send(self._supervisor, "started", pidfds)
        status = self._wait(client)
        with suppress(OSError):
            os.write(self._supervisor.fileno(), status.to_bytes(4, "little"))

    def _start(self) -> tuple[subprocess.Popen[bytes], int]:
        """The client that is attached to the container, and the container's pid, or 0."""
        flags = ["--interactive"] if self._config["has_input"] else []
        client = self._attach("start", "--attach", *flags)
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            has_ended = client.poll() is not None
            try:
                state = self._docker.state()
            except NoSuchContainer:
                raise
            except Failure:
                return client, 0  # It may run, so only Docker can tell how it ends.
            if state["Status"] != "created":
                return client, state["Pid"]
            if has_ended:
                raise _start_failure(state)
            time.sleep(_POLL_SECONDS)
        calls.end(client)
        raise Failure(f"Docker did not start it in {_START_SECONDS} s\nCheck the daemon's log.")

    def _attach(self, *arguments: str) -> subprocess.Popen[bytes]:
        return self._docker.spawn(
            [*arguments, calls.NO_DETACHING, self._docker.name], self._streams
        )

    def _wait(self, client: subprocess.Popen[bytes]) -> int:
        """The client's own exit code is not trusted: it also ends when it loses the daemon."""
        has_complained = False
        while True:
            if client.poll() is None:
                pidfd = pidfd_open(client.pid)
                while not self._relay(pidfd):
                    pass
                os.close(pidfd)
                calls.end(client)
            try:
                state = self._docker.state()
            except NoSuchContainer:  # Somebody has removed it by force.
                return signal.SIGKILL
            except Failure as failure:
                if not has_complained:
                    self._say(f"{failure}; waiting for Docker to tell how the container ends")
                has_complained = True
                self._relay(None)
                continue
            has_complained = False
            if state["Status"] == "created":
                self._say("Docker never started the container")
                return 125 << 8
            if not state["Running"]:
                killed = {int(signal.SIGKILL)} if state.get("OOMKilled") else set()
                return calls.wait_status(state["ExitCode"], self._sent | killed)
            self._say("output may be missing here, as the connection to Docker was lost")
            flags = [] if self._config["has_input"] else ["--no-stdin"]
            client = self._attach("attach", "--sig-proxy=false", *flags)
            self._relay(None)

    def _relay(self, client: int | None) -> bool:
        """Pass signals on, for a while. Whether the client, a pidfd, has ended."""
        patience = _RETRY_SECONDS if self._unsent or client is None else None
        poller = select.poll()
        for source in self._sources if client is None else [*self._sources, client]:
            poller.register(source, select.POLLIN)
        ready = dict(poller.poll(patience and patience * 1000))
        if self._terminations in ready:
            os.read(self._terminations, 4096)
            self._unsent.append(signal.SIGTERM)
        if self._supervisor.fileno() in ready:
            message = protocol.receive(self._supervisor)
            if message is None:  # A container does not outlive its supervisor.
                self._sources.remove(self._supervisor.fileno())
            self._unsent.append(message["number"] if message else signal.SIGKILL)
        while self._unsent and client not in ready:
            number = int(self._unsent[0])
            self._sent.add(number)
            try:
                self._docker.ask("kill", f"--signal={number}", self._docker.name)
            except calls.UnknownSignal:
                pass
            except Failure:
                break
            del self._unsent[0]
        return client in ready

    def _say(self, text: str) -> None:
        with suppress(OSError):
            os.write(2, f"asynccontainer: {text}\n".encode())


def _start_failure(state: Mapping[str, Any]) -> Failure:
    """Classify a failed start by its text, since Docker gives the host's faults no code."""
    cause = state["Error"] or "see its logs"
    is_commands = state["ExitCode"] in _COMMANDS_CODES
    is_hosts = not is_commands and any(each in cause for each in _HOSTS_FAULTS)
    return Failure(f"Docker could not start it: {cause}", is_hosts=is_hosts)
