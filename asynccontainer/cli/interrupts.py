"""What Ctrl-C does to the container of a `launch`."""

from __future__ import annotations

import signal
from _thread import start_new_thread

from asynccontainer.agent.client import Client
from asynccontainer.cli import output
from asynccontainer.errors import Error


class Detached(BaseException):
    """The detach keys were pressed."""


class Interrupts:
    """The first stops the container, the second kills it, and the third leaves without it.

    The first two raise nothing, so that neither a submission nor the output is ever cut short.
    """

    def __init__(self, settings: dict[str, str]) -> None:
        self.count = 0
        self._settings = settings
        self._ids: list[str] = []
        signal.signal(signal.SIGINT, self._handle)

    def aim_at(self, id: str) -> None:
        """Add a container, and act on what was pressed while it was being submitted."""
        self._ids.append(id)
        if self.count:
            self._act(id)

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        if self.count > 2:
            output.note("leaving; 'asynccontainer ps' shows whether the container has ended")
            raise KeyboardInterrupt
        output.note("stopping; press Ctrl-C again to kill" if self.count == 1 else "killing")
        for id in self._ids:
            self._act(id)

    def _act(self, id: str) -> None:
        # These calls block, and the output must keep flowing meanwhile.
        start_new_thread(self._call, ("stop", id, {}))
        if self.count > 1:
            start_new_thread(self._call, ("kill", id, {"signal": int(signal.SIGKILL)}))

    def _call(self, method: str, id: str, params: dict[str, int]) -> None:
        try:
            Client(self._settings).call(method, ref=id, **params)
        except (Error, OSError):
            return  # It has ended already, or the main thread meets the same trouble and says so.
