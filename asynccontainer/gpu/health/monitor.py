"""The health monitor: it keeps the health helper alive, and bounds every wait for its answers."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import anyio
import msgspec

from asynccontainer.gpu.nvml import client
from asynccontainer.tasks import Notifier, Task

_log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 60
# After a helper has lived this long, its end is no part of a series.
_STEADY_SECONDS = 30
# Xids that end one program and need no reset: RESTART_APP in NVIDIA's Xid catalog, less the
# memory error 94, and those that NVIDIA's device plugin passes over.
_APPLICATION_XIDS = frozenset(
    {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 45, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80}
    | {82, 83, 84, 85, 86, 88, 89, *range(96, 106), 109, *range(126, 136), 139}
)
# Notices after which the GPU goes on working: IGNORE in the catalog.
_HARMLESS_XIDS = frozenset(
    {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 157, 160, 161}
)
_MEANINGS = {
    48: "double-bit ECC error",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "its firmware does not answer",
    120: "firmware error",
}


class HealthReport(msgspec.Struct):
    """One piece of news about one whole GPU."""

    gpu: str
    xid: int | None = None
    gpu_instance: int | None = None
    double_bit: bool = False
    lost: bool = False
    unwatched: str | None = None  # Why it sends no events.
    external: dict[str, dict[int, str]] | None = None  # By UUID of the GPU or slice, then by pid.

    @property
    def fault(self) -> str | None:
        """The fault that it reports, in words, if it reports one."""
        if self.xid is not None and self.xid not in _APPLICATION_XIDS | _HARMLESS_XIDS:
            meaning = _MEANINGS.get(self.xid)
            return f"Xid {self.xid}: {meaning}" if meaning else f"Xid {self.xid}"
        if self.double_bit:
            return _MEANINGS[48]
        return "GPU is lost" if self.lost else None


class HealthMonitor:
    """The engine's end of the health helper. `gpus` has the UUIDs of each GPU's slices.

    `on_late` is called when an answer that `ask` stopped waiting for has come, or never will.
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
        self._news = Notifier()
        # When each open question was asked.
        self.unanswered = dict.fromkeys(gpus, self._now())
        # The GPUs whose answers `ask` has stopped waiting for.
        self.overdue: set[str] = set()
        self._answered_late: dict[str, float] = {}
        self.task = Task(self._keep_alive())  # For its owner to start and cancel.

    async def ask(self, gpus: Collection[str], patience: float) -> None:
        """Have these reported on. No question is waited for beyond the age of `patience`."""
        if self._failures > 1 and self._input is None:
            return
        for gpu in gpus:
            # A late answer counts for a second, or a slow driver would be asked for ever.
            is_fresh = self._answered_late.get(gpu, -1) > self._now() - 1
            if gpu not in self.unanswered and not is_fresh:
                self.unanswered[gpu] = self._now()
                self._send(gpu)
        await self.wait(gpus, patience)
        self.overdue.update(self.unanswered.keys() & gpus)

    async def wait(self, gpus: Collection[str], patience: float) -> None:
        """Wait until these have answered, or their questions are `patience` seconds old."""
        while asked := [self.unanswered[gpu] for gpu in gpus if gpu in self.unanswered]:
            if (left := max(asked) + patience - self._now()) <= 0:
                return
            with anyio.move_on_after(left):
                await self._news.next()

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
            # Only open questions are sent: one may crash the helper, and events must go on.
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
            await client.kill(helper)

    def _settle(self, gpus: list[str]) -> None:
        for gpu in gpus:
            self.unanswered.pop(gpu, None)
            if gpu in self.overdue:
                self.overdue.remove(gpu)
                self._answered_late[gpu] = self._now()
                self._on_late()
        self._news.fire()
