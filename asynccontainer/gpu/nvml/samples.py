"""What GPUs are doing now."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from asynccontainer.gpu.nvml.client import Nvml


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
