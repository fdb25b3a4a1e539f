"""Slurm as a batch system. Every command in a job loads this, so the heavy parts load on use."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from asynccontainer.errors import Error, SettingsError
from asynccontainer.integrations.slurm import claims
from asynccontainer.integrations.slurm.step import Step, find_step, find_task, shares_gpus
from asynccontainer.settings.batch import BatchStep, current_step

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from contextlib import AbstractAsyncContextManager
    from pathlib import Path

    from asynccontainer.settings.batch import GpuT
    from asynccontainer.spec import Spec


class SlurmStep(BatchStep):
    """The step of a Slurm job that this process is part of."""

    limit_remedy = (
        "Leave the limit out, and ask Slurm for it with `srun --mem` or `--cpus-per-task`."
    )

    def __init__(self, step: Step) -> None:
        self._step = step
        self.title = f"Slurm job {step.job}"
        self.process = step.process
        self.shares_gpus = shares_gpus()
        absence = f"This step of {self.title} has no GPU; ask Slurm for one with --gpus."
        self.gpu_absence = None if step.gpus else absence

    @classmethod
    def current(cls) -> SlurmStep:
        return _current()

    @classmethod
    def check_claim(cls, state_dir: str, socket: str) -> None:
        claims.check_directory(state_dir, socket, _current()._step if current_step() else None)

    def state_dir(self, usual: str) -> str:
        return f"{claims.steps_directory(usual)}/{self._step.name}"

    def task_pid(self) -> int | None:
        return find_task(self._step)

    def check_settings(self, *, cgroup_parent: str | None, is_shared: bool) -> None:
        if cgroup_parent and cgroup_parent.startswith("/"):
            raise SettingsError(
                f"--cgroup-parent {cgroup_parent} would take containers out of {self.title}; "
                "give a relative path, or leave it out"
            )
        if is_shared:
            raise SettingsError(
                "an agent in a Slurm job cannot be shared; leave out --socket-group"
            )

    def check_agent(self, socket: str, pid: int) -> None:
        claims.check_agent(socket, pid, self._step)

    def check(self, spec: Spec, *, is_over: bool) -> None:
        if is_over:
            raise Error("the Slurm step of this engine has ended\nSubmit another job.")
        if spec.containerizer != "native":
            raise Error(
                "Docker's containers would run outside this Slurm job, and outlive it\n"
                'Use "containerizer": "native".'
            )

    def takeover_error(self, state_dir: Path) -> Error:
        return SettingsError(
            f"{state_dir} has containers from outside Slurm, which job {self._step.job} must not "
            "take over; give the job another --state-dir"
        )

    def own_gpus(self, gpus: Sequence[GpuT], dev: Path) -> tuple[list[GpuT], str]:
        from asynccontainer.integrations.slurm.gres import own_gpus

        try:
            own = own_gpus(gpus, self._step.gpus, dev)
        except LookupError as cause:
            return [], (
                f"Cannot tell which GPUs {self.title} has: {cause}. "
                "Have root set ConstrainDevices=yes in cgroup.conf."
            )
        return own, f"NVML finds none of the GPUs of {self.title}."

    def claim(self, sockets: Iterable[str]) -> None:
        from asynccontainer.integrations.slurm.leftovers import register

        register(self._step, sockets)

    def cleaning_up(self, state_dir: str) -> AbstractAsyncContextManager[None]:
        from asynccontainer.integrations.slurm.leftovers import cleaning_up

        return cleaning_up(self._step, state_dir)


@cache
def _current() -> SlurmStep:
    """A process stays in its step, even once the step's processes can no longer be found."""
    return SlurmStep(find_step())
