"""The one interface to a batch system that this process runs under.

The system's own code is in `integrations`, and is loaded only when the environment names a job.
The command line imports this module on every call, so it imports next to nothing.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from contextlib import AbstractAsyncContextManager
    from pathlib import Path
    from typing import Protocol, TypeVar

    from asynccontainer.errors import Error
    from asynccontainer.linux.process import Identity
    from asynccontainer.spec import Spec

    class NodeGpu(Protocol):
        """What a batch system needs to know of a GPU or a MIG slice that NVML lists."""

        @property
        def uuid(self) -> str: ...
        @property
        def minor(self) -> int: ...
        @property
        def partitioned(self) -> bool: ...
        @property
        def mig(self) -> object: ...

    GpuT = TypeVar("GpuT", bound=NodeGpu)

# Added to a socket's path, this names the claim file that says which step listens there.
CLAIM_SUFFIX = ".slurm"

_SYSTEM = "asynccontainer.integrations.slurm.system"
# The shell of `salloc` has the job's id too, but runs on a login node and has none of these.
_ON_A_NODE = ("SLURMD_NODENAME", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


class BatchStep(ABC):
    """The step of a batch job that this process is part of. Its containers end with the step."""

    # How messages name the job, such as "Slurm job 42".
    title: str
    # The process that lasts as long as the step, if one can be seen.
    process: Identity | None
    # Why the step has no GPU, with the remedy, or None if it has some.
    gpu_absence: str | None
    # Whether the system has given other jobs the same GPUs.
    shares_gpus: bool
    # What to do instead when a container's limit cannot be set inside the job.
    limit_remedy: str

    @classmethod
    @abstractmethod
    def current(cls) -> BatchStep:
        """The step that the environment describes."""

    @classmethod
    @abstractmethod
    def check_claim(cls, state_dir: str, socket: str) -> None:
        """Refuse a state directory that is in use across the boundary of a step."""

    @abstractmethod
    def state_dir(self, usual: str) -> str:
        """The step's default state directory, beneath the user's usual one."""

    @abstractmethod
    def task_pid(self) -> int | None:
        """The process that the system started for this step, if it is still there."""

    @abstractmethod
    def check_settings(self, *, cgroup_parent: str | None, is_shared: bool) -> None:
        """Refuse settings that would take containers out of the job."""

    @abstractmethod
    def check_agent(self, socket: str, pid: int) -> None:
        """Refuse the agent with that pid, which listens at `socket`, unless it is this job's."""

    @abstractmethod
    def check(self, spec: Spec, *, is_over: bool) -> None:
        """Refuse a request that the step cannot run."""

    @abstractmethod
    def takeover_error(self, state_dir: Path) -> Error:
        """The refusal of a state directory that has containers from outside the batch system."""

    @abstractmethod
    def own_gpus(self, gpus: Sequence[GpuT], dev: Path) -> tuple[list[GpuT], str]:
        """The step's own among the node's GPUs, and what to say if there is none. Blocks."""

    @abstractmethod
    def claim(self, sockets: Iterable[str]) -> None:
        """Record that this step's agent listens at `sockets`."""

    @abstractmethod
    def cleaning_up(self, state_dir: str) -> AbstractAsyncContextManager[None]:
        """An agent's life: first remove what ended steps left, and last what this one leaves."""


def in_batch_job() -> bool:
    """Whether the environment says that this process runs on a node of a batch job."""
    return bool(os.environ.get("SLURM_JOB_ID")) and any(name in os.environ for name in _ON_A_NODE)


def current_step() -> BatchStep | None:
    """This process's step, or None outside a batch job."""
    return _system().current() if in_batch_job() else None


def check_claim(state_dir: str, socket: str) -> None:
    """Refuse a state directory of another step, or inside a job one that is served from outside.

    The caller holds the directory's start lock.
    """
    if in_batch_job() or os.path.exists(socket + CLAIM_SUFFIX):
        _system().check_claim(state_dir, socket)


def _system() -> type[BatchStep]:
    from importlib import import_module

    system: type[BatchStep] = import_module(_SYSTEM).SlurmStep
    return system
