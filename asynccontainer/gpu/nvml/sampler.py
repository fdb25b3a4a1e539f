"""What GPUs are doing now."""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio
import msgspec

from asynccontainer.gpu.devices import Device
from asynccontainer.gpu.nvml.client import Nvml, NvmlError


@dataclass(frozen=True, kw_only=True)
class GpuProcess:
    """A process that draws and computes counts as computing, and an MPS client as that."""

    pid: int
    kind: Literal["compute", "graphics", "mps"]
    memory: int | None = None
    utilization: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sample:
    """In bytes and percent. What NVML would not tell is None, as is all load under MIG."""

    memory_used: int | None = None
    utilization: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    problem: str | None = None  # The GPU is lost, or NVML does not know it.


async def sample(nvml: Nvml, uuids: Iterable[str]) -> dict[str, Sample]:
    """GPUs or MIG slices, by UUID. Raises NvmlError if NVML hangs or crashes."""
    return msgspec.convert(await nvml.call("sample", list(uuids)), dict[str, Sample])


# A report on many containers shares one round.
_FRESH_SECONDS = 0.5
_DEVICE_SECONDS = 1
# A helper that hangs in the driver may never end, so such a device is not asked again at once.
_SHUN_SECONDS = 60


class Sampler:
    """Each round has a helper of its own, so none is left to keep the GPUs open."""

    def __init__(self) -> None:
        self._round: asyncio.Task[None] | None = None
        self._began = self._ended = -math.inf
        self._readings: dict[str, Sample] = {}
        self._shunned_until: dict[str, float] = {}

    async def read(
        self, library: Path, devices: Sequence[Device], patience: float
    ) -> Mapping[str, Sample]:
        """By UUID, for those that answer within `patience` seconds of the round's start."""
        now = time.monotonic()
        if self._round is None or (self._round.done() and now > self._ended + _FRESH_SECONDS):
            self._began, self._readings = now, {}
            self._round = asyncio.create_task(self._go_round(library, devices))
        readings = self._readings
        await asyncio.wait([self._round], timeout=max(self._began + patience - now, 0))
        return readings

    async def close(self) -> None:
        if self._round:
            self._round.cancel()
            await asyncio.wait([self._round])

    async def _go_round(self, library: Path, devices: Sequence[Device]) -> None:
        nvml, is_started = Nvml(library), False
        try:
            with suppress(NvmlError, OSError):
                for device in devices:
                    if device.problem or self._shunned_until.get(device.uuid, 0) > time.monotonic():
                        continue
                    if not is_started:  # It may take seconds, which are no device's fault.
                        await nvml.start()
                    is_started = await self._ask(nvml, device)
        finally:
            await nvml.close()
            self._ended = time.monotonic()

    async def _ask(self, nvml: Nvml, device: Device) -> bool:
        """Whether the helper is still there."""
        with anyio.move_on_after(_DEVICE_SECONDS), suppress(NvmlError):
            self._readings |= await sample(nvml, [device.uuid])
            return True
        self._shunned_until[device.uuid] = time.monotonic() + _SHUN_SECONDS
        return False
