"""Keeping the health helper alive, and asking it questions that no caller has to wait out."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec

from asynccontainer.gpu.nvml import client

_log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 60
# After a helper has lived this long, its end is no part of a series.
_STEADY_SECONDS = 30


class HealthReport(msgspec.Struct):
    """One piece of news about one whole GPU."""

    gpu: str
    xid: int | None = None
    gpu_instance: int | None = None
    double_bit: bool = False
    lost: bool = False
    unwatched: str | None = None  # Why it sends no events.
    external: dict[str, dict[int, str]] | None = None  # By UUID of the GPU or slice, then by pid.


class HealthMonitor:
    """`gpus` has the UUIDs of each GPU's slices. `on_late` is called when an answer that `ask`
    stopped waiting for has come, or never will.
    """

    def __init__(
        self,
        find_library: Callable[[], Path],
        gpus: Mapping[str, list[str]],
        *,
        finds_external: bool,
        on_report: Callable[[HealthReport], None],
        on_late: Callable[[], None],
    ) -> None:
        self.gpus = gpus
        self._find_library = find_library
        self._finds_external = finds_external
        self._on_report = on_report
        self._on_late = on_late
        self._now = asyncio.get_running_loop().time
        self._input: asyncio.StreamWriter | None = None
        self._failures = 0
        self._news = asyncio.Event()
        # When each open question was asked.
        self.unanswered = dict.fromkeys(gpus, self._now())
        self._overdue: set[str] = set()
        self._answered_late: dict[str, float] = {}
        self.task = asyncio.create_task(self._keep_alive())

    @property
    def is_awaited(self) -> bool:
        return bool(self._overdue)

    async def ask(self, gpus: Collection[str], patience: float) -> None:
        """Have these reported on. No question is waited for beyond the age of `patience`."""
        if self._failures > 1 and self._input is None:
            return
        for gpu in gpus:
            # Or a driver that is always slow would be asked again for ever.
            is_fresh = self._answered_late.get(gpu, -1) > self._now() - 1
            if gpu not in self.unanswered and not is_fresh:
                self.unanswered[gpu] = self._now()
                self._send(gpu)
        await self.wait(gpus, patience)
        self._overdue.update(self.unanswered.keys() & gpus)

    async def wait(self, gpus: Collection[str], patience: float) -> None:
        while asked := [self.unanswered[gpu] for gpu in gpus if gpu in self.unanswered]:
            if (left := max(asked) + patience - self._now()) <= 0:
                return
            with anyio.move_on_after(left):
                await self._news.wait()

    def _send(self, gpu: str) -> None:
        if self._input and not self._input.is_closing():
            self._input.write(gpu.encode() + b"\n")

    async def _keep_alive(self) -> None:
        while True:
            began = self._now()
            try:
                await self._run_helper()
                cause = "it crashed"
            except (OSError, ValueError, client.NvmlError) as error:
                cause = str(error) or "it hung"
            self._failures = 1 if self._now() - began > _STEADY_SECONDS else self._failures + 1
            _log.warning("The NVML helper that watches the GPUs starts again, since %s.", cause)
            if self._failures > 1:  # A broken check must not keep every GPU from use.
                _log.warning(
                    "Until it works, GPUs are granted without a check for external processes."
                )
                self._settle(list(self.unanswered))
            await asyncio.sleep(min(_FIRST_PAUSE * 2 ** min(self._failures, 16), _LONGEST_PAUSE))

    async def _run_helper(self) -> None:
        helper = await client.spawn("health.helper")
        assert helper.stdin
        assert helper.stdout
        try:
            self._input = helper.stdin
            orders = [str(self._find_library()), self.gpus, self._finds_external]
            self._input.write(msgspec.json.encode(orders) + b"\n")
            # Only what is wanted: a question may be what crashes it, and events must go on.
            for gpu in self.unanswered:
                self._send(gpu)
            with anyio.fail_after(client.CALL_DEADLINE):
                line = await helper.stdout.readline()
            while line:
                report = msgspec.json.decode(line, type=HealthReport)
                self._on_report(report)
                if report.external is not None:
                    self._settle([report.gpu])
                line = await helper.stdout.readline()
        finally:
            self._input = None
            with suppress(ProcessLookupError):
                helper.kill()
            # A process that is stuck inside the driver may never end.
            with anyio.move_on_after(1, shield=True):
                await helper.wait()

    def _settle(self, gpus: list[str]) -> None:
        for gpu in gpus:
            self.unanswered.pop(gpu, None)
            if gpu in self._overdue:
                self._overdue.remove(gpu)
                self._answered_late[gpu] = self._now()
                self._on_late()
        self._news.set()
        self._news = asyncio.Event()
