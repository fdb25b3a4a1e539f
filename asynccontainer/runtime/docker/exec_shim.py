"""The exec shim: it runs `docker exec`, and signals and kills what that starts.

Docker cannot signal an exec's processes, so the shim finds them from the host.
"""

import fcntl
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from asynccontainer.linux.descriptors import pidfd_open, signalfd
from asynccontainer.linux.process import has_ended, send_signal, stat_fields
from asynccontainer.runtime import protocol
from asynccontainer.runtime.docker import calls, variables
from asynccontainer.runtime.docker.calls import Docker
from asynccontainer.runtime.exec.reaper import KILL_ALL
from asynccontainer.runtime.steps import Failure


class ProcessEntry(NamedTuple):
    """A process as the host's /proc shows it."""

    pid: int
    parent: int
    session: int


class PidNamespace:
    """The processes in the pid namespace of `init`."""

    def __init__(self, init: int) -> None:
        self._init = init
        # Held open, so that no later namespace can get its number.
        self.namespace = os.open(f"/proc/{init}/ns/pid", os.O_RDONLY)
        self._shim = int(stat_fields(init)[1])

    def exec_commands(self) -> set[int]:
        """The commands of execs, which the runtime leaves to init's parent once they run."""
        return {each.pid for each in self._living() if each.parent == self._shim} - {self._init}

    def kill(self, leader: int | None, mark: str) -> None:
        """Kill the leader's session, whatever has `mark` in its environment, and their children."""
        doomed: set[int] = set()
        while found := {
            each.pid
            for each in self._living()
            if each.pid not in doomed
            and (each.session == leader or each.parent in doomed or _has(each.pid, mark))
        }:
            _signal(found, signal.SIGSTOP)  # A dead parent would hide its children.
            doomed |= found
        _signal(doomed, signal.SIGKILL)

    def _living(self) -> Iterator[ProcessEntry]:
        ours = os.fstat(self.namespace)
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError):
                if os.path.samestat(os.stat(f"/proc/{name}/ns/pid"), ours):
                    fields = stat_fields(name)
                    yield ProcessEntry(int(name), int(fields[1]), int(fields[3]))


def _has(pid: int, mark: str) -> bool:
    with suppress(OSError):
        return mark.encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return False


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


_MARK = "ASYNCCONTAINER_EXEC"
_POLL_SECONDS = 0.005
# How long a client that has printed something gets to show that it was a refusal.
_REFUSAL_SECONDS = 1
_REFUSALS = (b"OCI runtime exec failed", b"Error response from daemon", b"unable to find ")


class ExecShim:
    """One exec in a Docker container. It speaks to the supervisor as an exec reaper does."""

    def __init__(
        self,
        docker: Docker,
        config: Mapping[str, Any],
        request: Mapping[str, Any],
        connection: socket.socket,
    ) -> None:
        self._docker = docker
        self._config = config
        self._request = request
        self._connection = connection
        self._token = os.urandom(8).hex()
        self._leader: int | None = None
        self._command: int | None = None

    def run(self) -> None:
        """Start the command, and report its start and its end."""
        if obstacle := variables.obstacle(self._request["env"]):
            raise Failure(obstacle)
        self._processes = processes = self._find_container()
        near, far = self._open_streams()
        # One at a time, so that the one new process is ours.
        fcntl.flock(processes.namespace, fcntl.LOCK_EX)
        if KILL_ALL in signal.sigpending():
            raise Failure("Docker had not started the command in time")
        earlier = processes.exec_commands()
        client = self._spawn(near)
        try:
            self._await_command(client, earlier, far[:2])
            fcntl.flock(processes.namespace, fcntl.LOCK_UN)
            if client.poll():
                _check_for_refusal(far[:2], near[1:])
            protocol.send(self._connection, "started", far)
            for descriptor in {*near, *far}:
                os.close(descriptor)
            protocol.send(self._connection, "ended", status=self._wait(client))
        finally:
            calls.end(client)

    def _find_container(self) -> PidNamespace:
        state = self._docker.state()
        if not state["Running"]:
            raise Failure("the container has ended")
        with suppress(OSError):
            # Under a remote daemon, the pid is another process's here.
            name = self._docker.name
            id = self._docker.ask("container", "inspect", "--format={{.Id}}", name).strip()
            processes = PidNamespace(state["Pid"])
            if id in Path(f"/proc/{state['Pid']}/cgroup").read_text():
                return processes
        raise Failure(
            "the agent may not signal this container's processes, so it could not end an exec\n"
            f"Run the agent as root on Docker's host, or use `docker exec {self._docker.name}`."
        )

    def _open_streams(self) -> tuple[list[int], list[int]]:
        """The client's three, and the far ends in the order in which the supervisor takes them."""
        if window := self._request["terminal"]:
            master, slave = calls.open_terminal(window)
            return [slave] * 3, [master]
        (output, our_output), (errors, our_errors) = os.pipe(), os.pipe()
        if not self._request["stdin"]:
            return [os.open(os.devnull, os.O_RDONLY), our_output, our_errors], [output, errors]
        our_input, input = os.pipe()
        return [our_input, our_output, our_errors], [output, errors, input]

    def _spawn(self, streams: list[int]) -> subprocess.Popen[bytes]:
        request, flags = self._request, [calls.NO_DETACHING]
        flags += ["--interactive"] if request["stdin"] or request["terminal"] else []
        flags += ["--tty"] if request["terminal"] else []
        flags += [f"--user={self._config['user']}"] if self._config["user"] else []
        flags += [f"--workdir={request['workdir']}"] if request["workdir"] else []
        env = {**request["env"], **self._config["fixed_env"], _MARK: self._token}
        with variables.handed_over(env, self._docker.environment) as given:
            arguments = ["exec", *flags, *given.flags, self._docker.name, *request["command"]]
            return self._docker.spawn(arguments, streams, given.environment, [given.descriptor])

    def _await_command(
        self, client: subprocess.Popen[bytes], earlier: set[int], outputs: list[int]
    ) -> None:
        """Wait until the command runs. A short one may be over before it is seen."""
        deadline, printed = time.monotonic() + calls.CALL_SECONDS, False
        while client.poll() is None:
            if new := self._processes.exec_commands() - earlier:
                with suppress(ProcessLookupError):
                    self._command, self._leader = pidfd_open(min(new)), min(new)
                return
            if not printed and select.select(outputs, [], [], 0)[0]:
                deadline, printed = time.monotonic() + _REFUSAL_SECONDS, True
            if time.monotonic() > deadline:
                if printed:
                    return
                raise Failure(f"Docker did not start the command in {calls.CALL_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def _wait(self, client: subprocess.Popen[bytes]) -> int:
        sent: set[int] = set()
        if client.poll() is None:
            ended, killing = pidfd_open(client.pid), signalfd(KILL_ALL)
            poller = select.poll()
            for source in (ended, killing, self._connection.fileno()):
                poller.register(source, select.POLLIN)
            while ended not in (ready := dict(poller.poll())):
                if killing in ready or not (message := protocol.receive(self._connection)):
                    return self._kill()
                if self._command:
                    sent.add(message["number"])
                    send_signal(self._command, message["number"])
        if client.wait() < 0 or (self._command and not has_ended(self._command)):
            return self._kill()  # The client or the daemon has died, and nobody would end it.
        return calls.wait_status(client.returncode, sent)

    def _kill(self) -> int:
        self._processes.kill(self._leader, f"{_MARK}={self._token}")
        return signal.SIGKILL


def _check_for_refusal(outputs: list[int], inlets: list[int]) -> None:
    """Find a failed start by its text, which Docker prints as if it were the command's output."""
    for output, inlet in zip(outputs, inlets, strict=False):
        data = b""
        while select.select([output], [], [], 0)[0]:
            data += os.read(output, 1 << 16)
        if not data.startswith(_REFUSALS):
            os.write(inlet, data)
            continue
        text = (
            f"Docker could not start the command: {' '.join(data.decode(errors='replace').split())}"
        )
        if "exec: " in text and ("not found" in text or "no such file" in text):
            raise Failure(text, "not_found")
        raise Failure(text, "not_executable" if "exec: " in text else None)
