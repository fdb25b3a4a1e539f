"""Making a container's sandbox, before it queues. It gets its name only once it is whole."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.to_thread

from asynccontainer.auth.principal import Member, Principal, run_as
from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import error_for, write_failure
from asynccontainer.images.store import ImageStore
from asynccontainer.images.workers.spawning import fetch_into
from asynccontainer.isolators.base import SANDBOX
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import make_in_root
from asynccontainer.spec import Spec
from asynccontainer.spec.problems import show

_FETCHES_FOR_A_USER = 8


class Sandboxes:
    """What makes the containers' sandboxes, with a limit on each user's fetches."""

    def __init__(self, images: ImageStore) -> None:
        self._images = images
        self._slots = defaultdict[str, anyio.Semaphore](
            lambda: anyio.Semaphore(_FETCHES_FOR_A_USER)
        )

    def has(self, container: ManagedContainer) -> bool:
        """Whether the sandbox of a container without a disk image is complete."""
        return (container.directory.path / SANDBOX).exists()

    async def provide(
        self, container: ManagedContainer, parent: Path, environment: Mapping[str, str]
    ) -> None:
        """Make a container's sandbox in `parent`, or leave nothing of it."""
        spec, principal = container.record.spec, container.record.principal
        sandbox = parent / SANDBOX
        draft = sandbox.with_suffix(".part")
        try:
            await _discard(draft)
            container.directory.path.mkdir(0o700, exist_ok=True)
            _make_empty(draft, principal)
            if spec.fetch:
                await self._fetch(container, draft, environment)
            if spec.sandbox_volumes:
                root = os.open(draft, os.O_PATH)
                await run_as(principal, lambda: _make_sources(root, spec))
            draft.rename(sandbox)
        except Exception as error:
            with suppress(OSError):
                await _discard(draft)
            if isinstance(error, OSError):
                raise write_failure(f"make the sandbox {sandbox}", error) from None
            raise

    async def _fetch(
        self, container: ManagedContainer, draft: Path, environment: Mapping[str, str]
    ) -> None:
        access = self._images.access(environment, container.record.principal)
        slots = self._slots[container.record.owner]
        if not slots.value:
            container.note = (
                "waiting to fetch its files: its owner's other fetches must finish first"
            )
            container.changed.fire()
        async with slots:
            if container.note:
                container.note = None
                container.changed.fire()
            await fetch_into(draft, container.record.spec.fetch, access)


async def _discard(draft: Path) -> None:
    if draft.exists():
        await anyio.to_thread.run_sync(remove_any_tree, draft, abandon_on_cancel=True)


def _make_empty(draft: Path, principal: Principal) -> None:
    draft.mkdir()
    draft.chmod(0o755)  # Whatever the umask.
    if isinstance(principal, Member):
        os.chown(draft, principal.uid, principal.gid)


def _make_sources(root: int, spec: Spec) -> None:
    """Make the volumes' sources. It closes `root`, since a cancelled caller does not wait."""
    with held(root):
        for volume in spec.sandbox_volumes:
            try:
                os.close(make_in_root(root, volume.source))
            except OSError as error:  # A fetched file may be in the way, which no wait cures.
                text = f"cannot make {show(volume.source)} in the sandbox: {error.strerror}"
                raise error_for(error, text) from None
