"""Binding a request to the pool that accepted it, whichever engine takes it up later. No I/O."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec

from asynccontainer.errors import Error, HostError
from asynccontainer.gpu.pool import Pool
from asynccontainer.settings import Settings, batch
from asynccontainer.spec import GpuRequest

_WHOLE = "every GPU of the host"


def scope_of(settings: Settings) -> str:
    """What narrows an engine's pool, in words. It is empty if the pool has the host's every GPU."""
    parts = [step.title] if (step := batch.current_step()) else []
    if (devices := settings.nvidia_gpu_devices) is not None:
        parts.append(f"--nvidia-gpu-devices={','.join(sorted(map(str, devices)))}")
    elif settings.gpu_count == 0:
        parts.append("--resources=gpus:0")
    return " with ".join(parts)


@dataclass(frozen=True)
class Acceptance:
    """The pool that accepted a request. `count` is how many GPUs the request came to there.

    Within the same scope a request follows the hardware, since UUIDs change when a device is
    replaced, or a virtual machine moves. Within another, it gets only `uuids`.
    """

    scope: str
    uuids: frozenset[str]
    count: int

    @classmethod
    def of(cls, request: GpuRequest, pool: Pool, scope: str) -> Self:
        """The pool's acceptance of a request. Raises Error if it could never be met."""
        uuids = frozenset(device.uuid for device in pool.devices if scope)
        return cls(scope, uuids, pool.demand(request).count)

    @classmethod
    def from_state(cls, state: object) -> Self | None:
        """The stored acceptance, or None if there is none or it is damaged."""
        try:
            return msgspec.convert(state, cls)
        except msgspec.ValidationError:
            return None

    def to_state(self) -> dict[str, Any]:
        """The acceptance as JSON values."""
        return {"scope": self.scope, "uuids": sorted(self.uuids), "count": self.count}

    def narrow(self, request: GpuRequest, pool: Pool, scope: str) -> Pool:
        """The part of `pool` that the request may use. Raises HostError if that is too small."""
        part = pool if self.scope in ("", scope) or pool.is_down else pool.within(self.uuids)
        # `all` leaves out faulty GPUs, but not those that another engine's settings leave out.
        faulty = sum(device.problem is not None for device in part.devices)
        try:
            found = part.demand(request).count
        except Error as error:
            if scope == self.scope or pool.is_down or not (scope or pool.devices):
                raise HostError(str(error)) from None
            found, faulty = 0, 0
        if found + faulty >= self.count:
            return part
        wanted = f"{self.count} GPU{'' if self.count == 1 else 's'}"
        raise HostError(
            f"it needs {wanted} of the pool that accepted it ({self.scope or _WHOLE}), and the "
            f"present pool ({scope or _WHOLE}) lacks {'it' if self.count == 1 else 'some'}\n"
            "It starts under an engine that has them; or remove it, and launch it again."
        )

    def is_covered_by(self, pool: Pool, scope: str) -> bool:
        """Whether `pool` has every GPU of the one that accepted the request."""
        uuids = {device.uuid for device in pool.devices}
        return scope in ("", self.scope) or bool(self.scope and self.uuids <= uuids)
