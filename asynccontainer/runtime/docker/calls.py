"""Docker's command, as a shim calls it for its one container."""

import fcntl
import json
import os
import signal
import subprocess
import termios
import tty
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.runtime.steps import Failure

CALL_SECONDS = 20
# Docker cannot turn detaching off, and its own keys begin with one that editors need.
NO_DETACHING = "--detach-keys=ctrl-^,ctrl-_,ctrl-^,ctrl-],ctrl-_"


class NoSuchContainer(Failure):
    """The daemon has answered, and has no such container."""


class UnknownSignal(Failure):
    """The daemon has answered, and refuses the signal."""


class Docker:
    """Docker's command, bound to one container."""

    def __init__(self, program: str, environment: Mapping[str, str], name: str) -> None:
        self.program = program
        self.environment = environment
        self.name = name

    def state(self) -> dict[str, Any]:
        """The `State` that `docker inspect` gives."""
        text = self.ask("container", "inspect", "--format={{json .State}}", self.name)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise Failure("Docker's answer is not the state of a container") from None

    def ask(self, *arguments: str) -> str:
        """Run the command, and give its output."""
        pipe = subprocess.PIPE
        client = self.spawn(arguments, (subprocess.DEVNULL, pipe, pipe))
        try:
            output, errors = client.communicate(timeout=CALL_SECONDS)
        except subprocess.TimeoutExpired:
            end(client)
            raise Failure(f"Docker did not answer in {CALL_SECONDS} s") from None
        if client.returncode:
            raise _classify(" ".join(errors.decode(errors="replace").split()))
        return output.decode(errors="replace")

    def spawn(
        self,
        arguments: Sequence[str],
        streams: Sequence[int],
        environment: Mapping[str, str] | None = None,
        inherited: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        """Start the command with these standard streams. It is killed when this process ends."""
        return subprocess.Popen(
            [self.program, *arguments],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            env=environment or self.environment,
            pass_fds=inherited,
            start_new_session=True,
            preexec_fn=_become_client,
        )


def end(client: subprocess.Popen[bytes]) -> None:
    """Kill a running client with its process group, since it may be a wrapper's shell."""
    if client.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(client.pid, signal.SIGKILL)
        client.wait()


def open_terminal(window: Sequence[int]) -> tuple[int, int]:
    """A master and its slave. It is raw, as the container's own terminal does the editing."""
    master, slave = os.openpty()
    tty.setraw(slave)
    termios.tcsetwinsize(master, (window[0], window[1]))
    os.set_blocking(master, False)
    return master, slave


def wait_status(code: int, sent: set[int]) -> int:
    """The wait status for Docker's exit code, which is 128 + N for signal N and for that code."""
    return code - 128 if code - 128 in sent else (code & 0xFF) << 8


def _classify(text: str) -> Failure:
    """Classify a failure by its text, since Docker's command gives all the same exit code."""
    if "no such container" in text.lower():
        return NoSuchContainer(f"Docker: {text}")
    return (UnknownSignal if "signal" in text.lower() else Failure)(f"Docker: {text}")


def _become_client() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if os.isatty(0):  # So that it hears of a new size.
        with suppress(OSError):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
