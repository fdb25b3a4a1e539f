"""Adding what the pool has to a spec's error, which is found before any pool is known."""

from collections import Counter

from asynccontainer.errors import SpecError
from asynccontainer.protocol.methods import Service
from asynccontainer.spec.gpus import SEE_POOL
from asynccontainer.status import Gpu


async def with_pool(error: SpecError, service: Service) -> SpecError:
    if SEE_POOL not in str(error):
        return error
    kinds = Counter(_kind(gpu) for gpu in await service.gpus() if not gpu.partitioned)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"
    return SpecError(str(error).replace(SEE_POOL, f"the pool has {listed}"))


def _kind(gpu: Gpu) -> str:
    return f"MIG {gpu.mig.profile}" if gpu.mig else gpu.name or "unknown model"
