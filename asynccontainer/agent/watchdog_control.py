"""The engine's end of the watchdog: keeping one running for as long as work is pending."""

import asyncio
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from asynccontainer.agent import watchdog
from asynccontainer.agent.state_lock import not_for_children
from asynccontainer.client.locator import agent_environment
from asynccontainer.client.state_directory import StateDirectory, tell_watchdog
from asynccontainer.linux.process import Identity

# Every launch is pending for a moment, and a run of them shares one watchdog.
_REST_SECONDS = 0.5
_RETRY_SECONDS = 1

_log = logging.getLogger(__name__)


class WatchdogControl:
    """Starts, arms and ends this engine's watchdog.

    `restarts` counts those in a row that led to this engine. `step` is the process that lasts as
    long as its Slurm step.
    """

    def __init__(self, state: StateDirectory, restarts: int, step: Identity | None) -> None:
        self._state = state
        self._restarts = restarts
        self.batch_step = step
        self._since = time.monotonic()
        self._is_needed: Callable[[], bool] | None = None
        self._on_start: Callable[[int], asyncio.Future[None] | None] = lambda _pid: None
        self._settling: asyncio.Future[None] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._fifo = -1
        self._open = ExitStack()
        self._told: str | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._next_start = 0.0
        self._has_warned = False

    def begin(
        self,
        is_needed: Callable[[], bool],
        on_start: Callable[[int], asyncio.Future[None] | None],
    ) -> None:
        """Take over from the last engine's watchdog. `on_start` is given each new one's pid."""
        self._is_needed, self._on_start = is_needed, on_start
        self._since = time.monotonic()
        self._state.end_watchdog(wait=False)  # It may be waiting for this very engine.
        self.adjust()

    def adjust(self) -> None:
        """Bring the watchdog into line with the work that is pending now."""
        if self._is_needed is None:
            return
        try:
            if self._is_needed():
                self._arm()
            elif self._process and self._told != watchdog.REST:
                self._tell(watchdog.REST)
                self._later(_REST_SECONDS, self._end_resting)
        except OSError as error:
            if not self._has_warned:
                _log.warning("no watchdog yet, so a crash would stall the queue: %s", error)
            self._has_warned = True
            self._later(_RETRY_SECONDS, self.adjust)

    def freeze(self) -> None:
        """Leave the watchdog as it is while the engine closes."""
        self._is_needed = None
        self._cancel_timer()

    async def settle(self) -> None:
        """Wait for what `on_start` began, which would report a dismissal as its own failure."""
        if self._settling and not self._settling.done():
            await asyncio.wait([self._settling], timeout=_RETRY_SECONDS)

    def dismiss(self) -> None:
        """End the watchdog."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            if watchdog.is_in_place(self._state, self._fifo):
                with suppress(OSError):
                    os.unlink(self._state.watchdog)
        self._told = None
        self._open.close()

    def close(self) -> None:
        """Let go of a watchdog that was not dismissed. If it is armed, it starts an agent."""
        self.freeze()
        self._open.close()
        if self._process:  # A program that held the engine may go on, and must keep no zombie.
            threading.Thread(target=self._process.wait, daemon=True).start()
            self._process = None

    def check_fifo(self) -> None:
        """Replace a watchdog whose FIFO was deleted, since that one would take it for a removal."""
        if self._process and not watchdog.is_in_place(self._state, self._fifo):
            self.dismiss()
        self.adjust()

    def _arm(self) -> None:
        if self._process is None:
            if (seconds := self._next_start - time.monotonic()) > 0:
                return self._later(seconds, self.adjust)
            self._start()
        if self._told != watchdog.WATCH:
            self._tell(watchdog.WATCH)
            self._cancel_timer()
        return None

    def _start(self) -> None:
        path = self._state.watchdog
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path, 0o600)
        with ExitStack() as theirs, ExitStack() as ours:
            theirs.callback(os.close, reader := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            theirs.callback(os.close, log := self._state.open_log())
            ours.callback(os.close, writer := os.open(path, os.O_WRONLY | os.O_NONBLOCK))
            ours.enter_context(not_for_children(writer))
            os.set_blocking(reader, True)
            self._process = subprocess.Popen(
                watchdog.command(self._state, self._restarts, self._since, self.batch_step),
                stdin=reader,
                stdout=log,
                stderr=log,
                cwd="/",
                env=agent_environment(),
                start_new_session=True,
            )
            # A FIFO's writing end counts as readable once its last reader has gone.
            loop = asyncio.get_running_loop()
            loop.add_reader(writer, self._replace)
            ours.callback(loop.remove_reader, writer)
            self._fifo, self._open = writer, ours.pop_all()
        self._told, self._has_warned = watchdog.WATCH, False
        self._cancel_timer()
        self._settling = self._on_start(self._process.pid)

    def _replace(self) -> None:
        """The watchdog was killed. One that never lasts is not replaced in a busy loop."""
        self.dismiss()
        self.adjust()
        self._next_start = time.monotonic() + _RETRY_SECONDS

    def _end_resting(self) -> None:
        if self._settling and not self._settling.done():  # Its pid must stay its own until then.
            self._later(_REST_SECONDS, self._end_resting)
        else:
            self.dismiss()
            self._next_start = 0

    def _tell(self, word: str) -> None:
        tell_watchdog(self._fifo, word)
        self._told = word

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
