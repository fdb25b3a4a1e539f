"""The base class of isolators, and what its hooks are given and give back."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from asynccontainer.auth.principal import Member
from asynccontainer.auth.quotas import Quota
from asynccontainer.runtime.plan import LaunchPlan, Plan
from asynccontainer.settings import Settings
from asynccontainer.spec import Spec
from asynccontainer.status import Gpu, Reason


async def _stay(pid: int) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Host:
    """The engine, as one isolator sees it."""

    # The same for every engine that opens this state directory, and for no other.
    engine_id: str
    # For the isolator's own files. It does not exist until the isolator makes it.
    folder: Path
    # JSON values that outlive the engine, on disk once `checkpoint` returns.
    state: dict[str, Any]
    checkpoint: Callable[[], Awaitable[None]]
    # Makes the queue ask `admit` again, after resources came free by some outside event.
    wake: Callable[[], None]
    # Runs a coroutine function until it returns or the engine stops.
    start_soon: Callable[[Callable[[], Awaitable[None]]], None]
    # Not public.
    _settings: Settings
    # Not public. Has a process of ours outlive the engine's service or login, as containers do.
    _place: Callable[[int], Awaitable[None]] = _stay
    # Not public. A member's quota as it is now.
    _quota: Callable[[Member], Quota] = lambda member: Quota()


@dataclass(kw_only=True, eq=False)
class Workload:
    """A container, as isolators see it."""

    id: str
    name: str
    # From `provision` on, what it leaves open is filled in from its image.
    spec: Spec
    # Exists from `prepare` until the container is removed.
    folder: Path
    # Not public. What `Isolator.state` gives, by isolator name.
    _states: dict[str, dict[str, Any]]
    # Puts every isolator's state on disk, as the engine also does before the command starts.
    checkpoint: Callable[[], Awaitable[None]]
    # The UUIDs that the status shows. Checkpointed like the state.
    gpus: list[str]
    # The ordinary user whose rights it must not exceed, if it came through a shared agent.
    member: Member | None = None
    # Its address and published ports, as the status shows them. Checkpointed like the state.
    address: str | None = None
    ports: list[dict[str, Any]] = field(default_factory=list)
    # Its image's layers, lowest first, and its stop signal, from `provision` on.
    layers: Sequence[str] = ()
    stop_signal: int | None = None
    # The host pid of its pid 1, from `isolate` (or `recover`) until that process has gone.
    pid: int | None = None
    # Not public. Told of the true pid 1, where `pid` is that of a stand-in.
    _on_init: Callable[[int], None] = lambda pid: None
    # Not public. Adds a warning to its status, which the command that launches it prints.
    _warn: Callable[[str], None] = lambda text: None
    # Not public. All parts merged, in `isolate`.
    _plan: LaunchPlan = field(default_factory=LaunchPlan)


@dataclass(frozen=True, kw_only=True)
class Waiting:
    """Why a container cannot be admitted yet, and the resources that it waits for."""

    message: str
    resources: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Why a container ended or must end. Without a `reason`, only the message is added."""

    message: str
    reason: Reason | None = None


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How the command ended. `snapshots` has the text of the files that the plan named."""

    code: int | None
    signal: int | None
    snapshots: Mapping[str, str]


class Isolator:
    """One aspect of a container. Every hook has a default that does nothing.

    Within a phase, the hooks of all isolators run concurrently, each after those of the
    isolators that it `requires`; `cleanup` runs before theirs. Raise `asynccontainer.Error`
    to fail with a message of your own, or `HostError` to have the launch tried again later.
    """

    name: ClassVar[str]
    requires: ClassVar[tuple[str, ...]] = ()
    # Seconds after which a hook counts as hung. `provision` and `watch` have no deadline.
    deadline: float = 30
    # Whether `explain` is also asked after exit code 0.
    explains_success: ClassVar[bool] = False
    # Not public. If true, `resources` is not called at start, only when somebody asks.
    _is_lazy: bool = False
    # Not public. Its `admit` comes first, since a request that it holds back reserves nothing.
    _admits_first: ClassVar[bool] = False

    def __init__(self, host: Host) -> None:
        self.host = host

    def state(self, workload: Workload) -> dict[str, Any]:
        """This isolator's checkpointed values for one container."""
        return workload._states.setdefault(self.name, {})

    def options(self, workload: Workload) -> Any:
        """What the spec has under `isolators` for this isolator, or None."""
        return workload.spec.isolators.get(self.name)

    async def resources(self) -> Mapping[str, Any]:
        """What it can hand out, by name. Called at start and for reports; it changes nothing."""
        return {}

    async def _place(self, pid: int) -> None:
        """Not public. Move a process of the engine to where it outlives a service or a login."""

    async def _detail(self, gpus: list[Gpu]) -> None:
        """Not public. Add to a report of the pool, in place, what is too costly for `resources`."""

    async def _drain(self, gpus: Sequence[str], drained: bool) -> None:
        """Not public. Take these GPUs out of the pool, or put them back."""

    async def _apply_quotas(self) -> None:
        """Not public. The quotas have been reloaded, and `Host._quota` gives the new ones."""

    def _refuse(self, spec: Spec) -> None:
        """Not public. Raise for a field that it cannot honour on any host, before any `check`."""

    def _asks_for(self, workload: Workload) -> Hashable:
        """Not public. Containers for which this is equal get the same answer from `admit`."""
        return msgspec.json.encode((workload.spec.resources, workload.spec.isolators))

    async def _size(self, workload: Workload) -> Fraction:
        """Not public. The most that it could be granted, in whole GPUs."""
        return Fraction(0)

    async def _is_withdrawn(self, workload: Workload) -> bool:
        """Not public. Whether something that it has reserved may be granted no more."""
        return False

    async def recover(self, workloads: Sequence[Workload]) -> None:
        """Take back the state of every recorded container, and remove orphans.

        Those with a `pid` are alive and must keep their reservations. Any other that was not
        yet cleaned up gets `cleanup` and `release` next.
        """

    async def check(self, workload: Workload) -> None:
        """Refuse a request that this host could never meet, before it is recorded."""

    async def provision(self, workload: Workload) -> None:
        """Do slow work that needs no reservation, before the container queues."""

    async def admit(self, workload: Workload, spoken_for: Set[str]) -> Waiting | None:
        """Reserve, or say why not yet. Earlier requests wait for `spoken_for`: take none of it.

        Admission is serial, so this must be quick.
        """
        return None

    async def release(self, workload: Workload) -> None:
        """Give the reservation back. Safe twice, and when there is none."""

    async def prepare(self, workload: Workload) -> Plan | None:
        """Give this isolator's part of the launch plan."""
        return None

    async def isolate(self, workload: Workload, pid: int) -> None:
        """Act on the container's pid 1, which is built and parked before the command starts."""

    async def watch(self, workload: Workload) -> Verdict | None:
        """Return a verdict when a limit is hit, which ends the container; None to stop watching."""
        return None

    async def usage(self, workload: Workload) -> Mapping[str, Any]:
        """Statistics by name. Asked once more, with no `pid`, between the end and `cleanup`."""
        return {}

    async def explain(self, workload: Workload, exit: Exit) -> Verdict | None:
        """Say why the command failed, after its processes have gone and before `cleanup`."""
        return None

    async def cleanup(self, workload: Workload) -> None:
        """Undo `prepare` and `isolate`. Safe twice, and after a `prepare` that never finished."""

    async def close(self) -> None:
        """Let go of helpers and descriptors as the engine stops. Containers go on."""
