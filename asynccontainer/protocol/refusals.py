"""Adding what the pool has to a spec's error, which is found before any pool is known."""

from collections import Counter

from asynccontainer.errors import GpuShareError, SpecError
from asynccontainer.protocol.methods import Service
from asynccontainer.status import Gpu


async def with_pool(error: GpuShareError, service: Service) -> SpecError:
    """The error, with the pool's contents in place of the advice to list them."""
    kinds = Counter(_kind(gpu) for gpu in await service.gpus() if not gpu.partitioned)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"
    return SpecError(f"{error.problem}; the pool has {listed}")


def _kind(gpu: Gpu) -> str:
    return f"MIG {gpu.mig.profile}" if gpu.mig else gpu.name or "unknown model"
