"""Watching the processes that containers' lifetimes are bound to."""

import asyncio
import os
from collections.abc import Callable, Iterable

import anyio

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store.record import Record
from asynccontainer.errors import Error, SettingsError
from asynccontainer.linux.process import Identity, has_ended, is_alive, open_process
from asynccontainer.settings import Settings
from asynccontainer.spec import Spec


class OwnerWatch:
    """`on_gone` is called for each container whose caller has ended."""

    def __init__(self, on_gone: Callable[[ManagedContainer], None], step: "StepWatch") -> None:
        self._step = step
        self._on_gone = on_gone
        self._watched: dict[Identity, tuple[int, set[ManagedContainer]]] = {}

    def add(self, container: ManagedContainer) -> None:
        caller = container.record.caller
        if caller is None:
            return
        if caller not in self._watched:
            pidfd = open_process(caller)
            if pidfd is None:
                self._on_gone(container)
                return
            self._watched[caller] = pidfd, set()
            asyncio.get_running_loop().add_reader(pidfd, self._ended, caller)
        self._watched[caller][1].add(container)

    def discard(self, container: ManagedContainer) -> None:
        if (caller := container.record.caller) and caller in self._watched:
            containers = self._watched[caller][1]
            containers.discard(container)
            if not containers:
                self._forget(caller)

    def is_present(self, container: ManagedContainer) -> bool:
        return container.record.caller in self._watched

    def files_for_supervisor(self, container: ManagedContainer) -> dict[str, int]:
        """With this, the container ends with its caller even while there is no engine."""
        caller = container.record.caller
        if container.record.lifetime == "tied" and caller and caller in self._watched:
            return {"caller": self._watched[caller][0]} | self._step.files_for_supervisor()
        return self._step.files_for_supervisor()

    def close(self) -> None:
        for caller in list(self._watched):
            self._forget(caller)

    def _ended(self, caller: Identity) -> None:
        for container in self._forget(caller):
            self._on_gone(container)

    def _forget(self, caller: Identity) -> set[ManagedContainer]:
        pidfd, containers = self._watched.pop(caller)
        asyncio.get_running_loop().remove_reader(pidfd)
        os.close(pidfd)
        return containers


class StepWatch:
    """Slurm loses track of daemons unless it has proctrack/cgroup. Outside it, this is idle."""

    def __init__(self, settings: Settings) -> None:
        self._state_dir = settings.state_dir
        self._step = settings._step
        self.keeper = self._step.keeper if self._step else None
        self._pidfd: int | None = None

    def open(self, records: Iterable[Record]) -> None:
        if self._step and any(not each.cleaned and not each.in_slurm for each in records):
            raise SettingsError(
                f"{self._state_dir} has containers from outside Slurm, which job "
                f"{self._step.job} must not take over; give the job another --state-dir"
            )
        self._pidfd = open_process(self.keeper) if self.keeper else None

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None

    @property
    def is_over(self) -> bool:
        return self.keeper is not None and (self._pidfd is None or has_ended(self._pidfd))

    async def wait(self) -> None:
        if self._pidfd is not None:
            await anyio.wait_readable(self._pidfd)
        elif self.keeper is None:
            await anyio.sleep_forever()

    def bind(self, record: Record) -> None:
        record.in_slurm, record.step_keeper = self._step is not None, self.keeper

    def check(self, spec: Spec) -> None:
        if self.is_over:
            raise Error("the Slurm step of this engine has ended\nSubmit another job.")
        if self._step and spec.containerizer == "docker":
            raise Error(
                "Docker's daemon would run the container outside this Slurm job\n"
                "Leave the containerizer field out."
            )

    def files_for_supervisor(self) -> dict[str, int]:
        """With this, the container ends with the step even while there is no engine."""
        return {} if self._pidfd is None else {"step": self._pidfd}


def is_outlived(record: Record) -> bool:
    """What an ended step left waiting or due for a restart is no later engine's to run."""
    return record.step_keeper is not None and not is_alive(record.step_keeper)
