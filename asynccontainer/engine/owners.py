"""Watching the processes that containers end with: their callers, and a batch job's step."""

import asyncio
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import anyio

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store.record import Record
from asynccontainer.linux.process import Identity, has_ended, is_alive, open_process
from asynccontainer.settings.batch import BatchStep


class OwnerWatch:
    """The owners of an engine's containers. `on_gone` is called for each whose caller has ended.

    `step` is that of the batch job which the engine is part of, if it is part of one.
    """

    def __init__(self, step: BatchStep | None, on_gone: Callable[[ManagedContainer], None]) -> None:
        self._step = step
        self._step_pidfd: int | None = None
        self._on_gone = on_gone
        self._callers: dict[Identity, tuple[int, set[ManagedContainer]]] = {}

    def check_may_take_over(self, state_dir: Path, records: Iterable[Record]) -> None:
        """Refuse to bring containers from outside into a batch job."""
        if self._step and any(not each.cleaned and not each.in_batch_job for each in records):
            raise self._step.takeover_error(state_dir)

    def open(self) -> None:
        """Begin to watch the step."""
        if self._step and self._step.process:
            self._step_pidfd = open_process(self._step.process)

    def bind(self, record: Record) -> None:
        """Bind a new container to the step, or refuse it."""
        if step := self._step:
            is_over = step.process and (self._step_pidfd is None or has_ended(self._step_pidfd))
            step.check(record.spec, is_over=bool(is_over))
            record.in_batch_job, record.step_keeper = True, step.process

    def is_outlived(self, record: Record) -> bool:
        """Whether its step has ended, so that no later engine may run it."""
        return record.step_keeper is not None and not is_alive(record.step_keeper)

    async def wait_for_step(self) -> None:
        """Wait until the step has ended."""
        if self._step_pidfd is not None:
            await anyio.wait_readable(self._step_pidfd)
        elif not (self._step and self._step.process):
            await anyio.sleep_forever()

    def add(self, container: ManagedContainer) -> None:
        """Watch its caller, if it has one."""
        caller = container.record.caller
        if caller is None:
            return
        if caller not in self._callers:
            pidfd = open_process(caller)
            if pidfd is None:
                self._on_gone(container)
                return
            self._callers[caller] = pidfd, set()
            asyncio.get_running_loop().add_reader(pidfd, self._ended, caller)
        self._callers[caller][1].add(container)

    def discard(self, container: ManagedContainer) -> None:
        """Stop watching for a container that has been removed."""
        if (caller := container.record.caller) and caller in self._callers:
            containers = self._callers[caller][1]
            containers.discard(container)
            if not containers:
                self._forget(caller)

    def has(self, container: ManagedContainer) -> bool:
        """Whether its caller is still there."""
        return container.record.caller in self._callers

    def files_for_supervisor(self, container: ManagedContainer) -> dict[str, int]:
        """The pidfds by which a container ends with its owners even while there is no engine."""
        files = {} if self._step_pidfd is None else {"step": self._step_pidfd}
        caller = container.record.caller
        if container.record.lifetime == "tied" and caller and caller in self._callers:
            files["caller"] = self._callers[caller][0]
        return files

    def close(self) -> None:
        """Watch nothing any more."""
        for caller in list(self._callers):
            self._forget(caller)
        if self._step_pidfd is not None:
            os.close(self._step_pidfd)
            self._step_pidfd = None

    def _ended(self, caller: Identity) -> None:
        for container in self._forget(caller):
            self._on_gone(container)

    def _forget(self, caller: Identity) -> set[ManagedContainer]:
        pidfd, containers = self._callers.pop(caller)
        asyncio.get_running_loop().remove_reader(pidfd)
        os.close(pidfd)
        return containers
