"""Removing containers: their record, their files, and their hold on an image."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from asynccontainer.engine.container import STOPPED, ManagedContainer
from asynccontainer.engine.copy import CopyWorkers
from asynccontainer.engine.index import ContainerIndex
from asynccontainer.engine.owners import OwnerWatch
from asynccontainer.engine.provisioning import Provisioner
from asynccontainer.engine.store.store import Store, StoreError
from asynccontainer.tasks import Tasks


@dataclass
class Remover:
    store: Store
    provisioner: Provisioner
    index: ContainerIndex
    callers: OwnerWatch
    tasks: Tasks
    files: CopyWorkers

    async def remove(self, container: ManagedContainer) -> None:
        """End it if need be. The caller's cancellation does not stop the removal."""
        if container.removal is None:
            container.end(STOPPED)
            container.removal = self.tasks.start(self._carry_out(container))
        await asyncio.shield(container.removal)

    async def remove_once_accepted(self, container: ManagedContainer) -> None:
        await container.until(lambda: container.is_accepted or container.refusal)
        if container.is_accepted:
            await self.remove(container)

    async def delete(self, container: ManagedContainer) -> None:
        """For one that has been cleaned up."""
        await self.files.release(container)
        # The record first: after a crash, files that have none are removed as orphans.
        try:
            await self.store.delete(container.id)
        except StoreError:
            await container.folder.remove()  # On a full disk, this makes room for the commit.
            with suppress(StoreError):
                await self.store.delete(container.id)
        else:
            await container.folder.remove()
        self.provisioner.release(container)

    async def _carry_out(self, container: ManagedContainer) -> None:
        try:
            await container.until(lambda: container.has_ended)
            if container.record.cleaned:
                await self.delete(container)
            else:  # Its own task deletes it, once the clean-up has succeeded.
                container.record.removed = True
                await container.save(self.store)
        except BaseException:
            container.removal = None
            raise
        self.index.discard(container)
        self.callers.discard(container)
