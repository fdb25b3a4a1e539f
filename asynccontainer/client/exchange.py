"""One call as a client sees it, over as many connections as it takes. No I/O."""

from __future__ import annotations

import time

from asynccontainer.errors import Error, NotFoundError
from asynccontainer.protocol import frames, sockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable, Iterator
    from typing import Any

    from asynccontainer.client.locator import Locator

# An agent that keeps dying is given up on; one that served for a while starts the count afresh.
_MOST_LOSSES = 20
_STEADY_SECONDS = 5
_USUAL_START_SECONDS = 15
# An agent accepts a request before it acts, so until then even these may be sent again.
_UNREPEATABLE = {
    "kill": "sending the signal, which may or may not have arrived",
    "exec": "starting the command, which may or may not have run, and does not run now",
}


class Exchange:
    def __init__(
        self,
        locator: Locator,
        method: str,
        params: dict[str, Any],
        make_status: Callable[[dict[str, Any]], Any],
    ) -> None:
        self.done = False
        self.result: Any = None
        self.losses = 0
        # Of the agent that it last went to.
        self.agent_pid = 0
        self._locator = locator
        self.method = method
        self._params = params
        self._make_status = make_status
        self._acceptances = 0
        self._unanswered_since: float | None = time.monotonic()
        self._passed: socket.socket | None = None
        # An older agent's refusal. The next connection asks that agent to make way for a new one.
        self._outdated: Error | None = None
        self._replacing: Error | None = None

    @property
    def ref(self) -> str:
        """What the call is about, if it names a container or a stored image."""
        return str(self._params.get("ref", ""))

    def await_agent(self) -> None:
        """From now on it waits for an agent, which it has yet to reach."""
        self.agent_pid, self._unanswered_since = 0, time.monotonic()

    def seconds_unanswered(self) -> float:
        """For how long no agent has accepted the request."""
        return 0 if self._unanswered_since is None else time.monotonic() - self._unanswered_since

    def stall(self) -> str | None:
        """A line for the user, if the agent is silent for a reason that is worth one."""
        is_starting = not self.agent_pid and self._locator.may_start_agent
        if is_starting and self.seconds_unanswered() < _USUAL_START_SECONDS:
            return None
        return describe(self._locator.path, self.agent_pid, self.seconds_unanswered())

    def begin(self) -> bytes:
        """The request to send on a new connection. It goes on where the last one stopped."""
        self._decoder = frames.Decoder(frames.MAX_REPLY)
        self._began = time.monotonic()
        self._is_accepted = False
        self._replacing, self._outdated = self._outdated, None
        if self._replacing:
            takeover = {"method": "shutdown", "params": {"takeover": True}}
            return frames.json_frame(frames.REQUEST, takeover)
        settings = self._locator.settings_to_check(self.method)
        request = {"method": self.method, "params": self._params, "settings": settings}
        return frames.json_frame(frames.REQUEST, request)

    def keep(self, passed: socket.socket) -> None:
        """Take the socket that comes with the result's frame, and is the result."""
        self._passed = passed

    def feed(self, data: bytes) -> Iterator[tuple[int, Any]]:
        """The statuses, progress and output that `data` completes. Raises the agent's error."""
        self._decoder.feed(data)
        while not self.done and (frame := self._decoder.take()):
            kind, payload = frame
            if self._replacing:
                if kind == frames.ERROR:  # Only a background agent makes way.
                    raise self._replacing
            elif kind == frames.OUTPUT:
                _, output, _, offset, _ = chunk = frames.read_output(payload)
                self._params["offset"] = offset
                self._params.pop("tail", None)
                if output:
                    self.losses = 0
                    yield kind, chunk
            elif kind == frames.STATUS and self.method == "events":
                event = frames.read_json(payload)
                self._params["after"], self.losses = event["number"], 0
                yield kind, event
            elif kind in (frames.STATUS, frames.PROGRESS):
                yield kind, frames.read_json(payload)
            elif kind == frames.ACCEPTED:
                self._params |= frames.read_json(payload)
                self._acceptances += 1
                self._is_accepted = True
                self._unanswered_since = None
                self._locator.settings_agreed = True
            elif kind == frames.RESULT:
                self.done, self.result = True, self._passed or frames.read_json(payload)
            elif kind == frames.ERROR:
                self._fail(frames.read_json(payload))

    def lost(self) -> None:
        """The connection ended before the answer. Raises unless the request may be sent again."""
        self.await_agent()
        if self._passed:
            self._passed.close()
            self._passed = None
        if self._acceptances and self.method in _UNREPEATABLE:
            raise Error(f"the agent ended while {_UNREPEATABLE[self.method]}")
        steady = time.monotonic() - self._began > _STEADY_SECONDS
        self.losses = 1 if steady else self.losses + 1
        if self.losses > _MOST_LOSSES:
            raise Error(f"the agent at {self._locator.path} keeps going away; see its log")

    def _fail(self, described: dict[str, Any]) -> None:
        error = frames.rebuild_error(described, self._make_status)
        is_older = described.get("revision", 0) < frames.REVISION
        # That is how an agent refuses a method or a parameter that it lacks.
        is_unknown = type(error) is Error and not self._is_accepted and self.method != "shutdown"
        if is_older and is_unknown and self._locator.may_start_agent:
            self._outdated = Error(
                f"{error}\nThe agent is of an older release; restart it, or its Python program."
            )
            return
        is_missing = isinstance(error, NotFoundError)
        if is_missing and self.method == "remove" and self._acceptances:
            self.done = True  # It was there when first asked for, and now it is gone.
        elif is_missing and self.method == "remove_image" and self._acceptances > 1:
            self.done, self.result = True, 0  # The agent that we lost got that far.
        else:
            raise error


if TYPE_CHECKING:
    pass


class Submissions:
    def __init__(self) -> None:
        self._told: dict[str, tuple[dict[str, object], int]] = {}
        self._agent_pid = 0

    def add(self, id: str, params: dict[str, object], exchange: Exchange) -> None:
        self._told[id] = params, exchange.agent_pid

    def discard(self, id: str) -> None:
        self._told.pop(id, None)

    def is_owed(self, id: str) -> bool:
        """Whether the agent of the last connection has yet to be told about this container."""
        return id in self._told and self._told[id][1] != self._agent_pid

    def to_repeat(
        self, exchange: Exchange, connection: sockets.Connection
    ) -> dict[str, object] | None:
        """Asked at each connection, since the agent may also change between two calls."""
        exchange.agent_pid = self._agent_pid = sockets.peer(connection)[0]
        if exchange.ref not in self._told:
            return None
        params, agent_pid = self._told[exchange.ref]
        self.add(exchange.ref, params, exchange)
        return params if exchange.losses or agent_pid != exchange.agent_pid else None


CHECK_SECONDS = 1
# An agent that is seen to run may only be busy, and gets longer.
_UNSEEN_SECONDS, _BUSY_SECONDS = 1.5, 15


def describe(path: str, pid: int, unanswered: float) -> str | None:
    """Why the agent is silent, if that is worth a line.

    `pid` is 0 if it is unknown. `unanswered` is the seconds that a request has gone unaccepted.
    """
    state = _process_state(pid)
    if state in (b"T", b"t"):
        return (
            f"waiting for the agent (pid {pid}), which is stopped by a signal or a debugger; "
            f"`kill -CONT {pid}` resumes it"
        )
    if unanswered >= (_BUSY_SECONDS if state else _UNSEEN_SECONDS):
        return f"waiting for the agent at {path}, which has not answered yet"
    return None


def _process_state(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1]
    except OSError:
        return None
