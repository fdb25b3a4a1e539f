"""Passing the signals that a client gets on to the commands that it is attached to."""

import signal
import socket
import time
from contextlib import suppress
from threading import Lock, Thread

from asynccontainer.cli import codes
from asynccontainer.cli.display import output
from asynccontainer.cli.targets import has_ended
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error, NotFoundError

# SIGHUP is not forwarded, so that a container outlives a lost terminal.
_FORWARDED = ("SIGINT", "SIGTERM", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2")
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
# `timeout` signals its child and then its process group, and the two must count as one.
_MERGE_SECONDS = 0.05


class Detached(BaseException):
    """The detach keys were pressed."""


class SignalProxy:
    """A forwarder of this process's signals. A second Ctrl-C kills, and a third exits.

    Only the third raises, so that neither a submission nor the output is ever cut short.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._merging: set[int] = set()
        self._lock = Lock()
        for name in _FORWARDED:
            signal.signal(signal.Signals[name], self._handle)

    @property
    def code_if_not_run(self) -> int:
        """The exit code for a command that has none of its own."""
        return 128 + self.received[0] if self.received else codes.NOT_RUN

    def _handle(self, number: int, frame: object) -> None:
        if number in self._merging:
            return
        self._merging.add(number)
        self.received.append(number)
        presses = self.received.count(number) if number == signal.SIGINT else 0
        if presses > 2:
            output.note("leaving; 'asynccontainer ps' shows whether the container has ended")
            raise KeyboardInterrupt
        self._begin()
        # Forwarding blocks, and the output must keep flowing meanwhile.
        Thread(target=self._forward, args=(number, presses), daemon=True).start()

    def _forward(self, number: int, presses: int) -> None:
        time.sleep(_MERGE_SECONDS)
        self._merging.remove(number)
        if presses:
            output.note("interrupted; press Ctrl-C again to kill" if presses == 1 else "killing")
        with self._lock:
            self._send(signal.SIGKILL if presses == 2 else number)

    def _begin(self) -> None:
        """React at once in the signal handler, before duplicate signals are merged."""

    def _send(self, number: int) -> None:
        raise NotImplementedError


class ContainerSignals(SignalProxy):
    """A signal proxy for containers. Those that have not started are cancelled instead.

    A container that waits for a restart is cancelled only by SIGINT, SIGTERM or SIGQUIT.
    """

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings
        self._ids: list[str] = []
        self._sent: list[int] = []
        super().__init__()

    def add(self, *ids: str) -> None:
        """Add containers, and act on the signals that came while they were being submitted."""
        with self._lock:
            self._ids += ids
            if self.received:
                self._signal(list(ids), self._sent)

    def _begin(self) -> None:
        # Cancel queued containers now, or they could start on GPUs that this same signal frees.
        Thread(target=self._signal, args=(list(self._ids), []), daemon=True).start()

    def _send(self, number: int) -> None:
        self._sent.append(number)
        self._signal(self._ids, [number])

    def _signal(self, ids: list[str], numbers: list[int]) -> None:
        if not ids:
            return
        client, cancelled = Client(self._settings), set()
        ends = any(number in _ENDING for number in self.received)
        with suppress(Error, OSError):  # `kill`, below, reports the same failure.
            refs = ids if ends else [id for id in ids if not _status(client, id).get("started")]
            cancelled = set(client.call("cancel", refs=refs))
            if numbers and len(ids) > 1:  # Thousands of an array's members may have ended.
                live = {status["id"] for status in client.call("containers")}
                ids = [id for id in ids if id in live]
        for number in numbers:
            for id in (each for each in ids if each not in cancelled):
                try:
                    client.call("kill", ref=id, signal=int(number), forwarded=True)
                except (Error, OSError) as error:
                    if not has_ended(client, id):
                        name = signal.Signals(number).name
                        output.complain(f"cannot forward {name}: {error}")


def _status(client: Client, id: str) -> dict[str, object]:
    try:
        return dict(client.call("status", ref=id))
    except NotFoundError:
        return {"state": "terminated"}


class ExecSignals(SignalProxy):
    """A signal proxy for an exec's command, over its channel to the supervisor."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        super().__init__()

    def _send(self, number: int) -> None:
        from asynccontainer.runtime import protocol

        with suppress(OSError):  # The command has ended, and the channel is closed.
            if number == signal.SIGKILL:
                protocol.send(self._channel, "kill")
            else:
                # These go to the process group, or a shell's children would outlive the shell.
                to_group = number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
                protocol.send(self._channel, "signal", number=int(number), group=to_group)
