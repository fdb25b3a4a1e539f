"""The supervisor's event loop: descriptors, deadlines and ended children."""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from asynccontainer.linux.descriptors import signalfd

Action = Callable[[], object]

_LONGEST_POLL = 86400


class Loop:
    """A small event loop on poll(2)."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._handlers: dict[int, Action] = {}
        self._deadlines: dict[Action, float] = {}
        self._reaped: dict[int, int] = {}
        self._wanted_child = 0
        self._child_signals: int | None = None
        self.on_reaped: dict[int, Action] = {}

    def on(self, descriptor: int, handler: Action) -> None:
        """Call `handler` whenever the descriptor is readable."""
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, select.POLLIN)

    def forget(self, descriptor: int) -> None:
        """Stop watching a descriptor."""
        if self._handlers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def later(self, seconds: float, action: Action) -> None:
        """Call `action` after so many seconds. Of an action's two deadlines, the earlier stands."""
        deadline = time.monotonic() + seconds
        self._deadlines[action] = min(deadline, self._deadlines.get(action, deadline))

    def cancel(self, action: Action) -> None:
        """Drop an action's deadline."""
        self._deadlines.pop(action, None)

    def run_until_ended(self, child: int, pidfd: int) -> int:
        """Run until the child has ended, and give its wait status."""
        self._wanted_child = child
        self.on(pidfd, lambda: self.forget(pidfd))
        self.run_until(lambda: pidfd not in self._handlers)
        return self._reaped[child] if self._reaped else os.waitpid(child, 0)[1]

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Run until the condition holds."""
        while True:
            patience = self._check_clock()
            if condition():
                return
            ready = self._poller.poll(patience)
            # Taken first, since a handler may close a descriptor and open another of its number.
            for descriptor, handler in [(each, self._handlers.get(each)) for each, _ in ready]:
                if handler and self._handlers.get(descriptor) is handler:
                    with suppress(BlockingIOError):
                        handler()
                    if condition():
                        return

    def reap_children(self) -> None:
        """Reap children from now on. A pid namespace cannot end while it holds a zombie of ours."""
        if self._child_signals is None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            self._child_signals = signals = signalfd(signal.SIGCHLD)
            self.on(signals, lambda: self._reap(signals))

    def _reap(self, signals: int) -> None:
        os.read(signals, 4096)
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._wanted_child:
                    self._reaped[reaped[0]] = reaped[1]
                elif action := self.on_reaped.pop(reaped[0], None):
                    action()

    def _check_clock(self) -> float | None:
        """Act on the deadlines that have passed, and give the milliseconds to the next."""
        while self._deadlines:
            action = min(self._deadlines, key=self._deadlines.__getitem__)
            if (left := self._deadlines[action] - time.monotonic()) > 0:
                return min(left, _LONGEST_POLL) * 1000
            del self._deadlines[action]
            action()
        return None
