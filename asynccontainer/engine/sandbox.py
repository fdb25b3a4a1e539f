"""Making a container's sandbox, before it queues. It gets its name only once it is whole."""

import os
import stat
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.to_thread

from asynccontainer.auth.principal import Member, run_as
from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import error_for, write_failure
from asynccontainer.images.fetching.spawning import fetch_into
from asynccontainer.images.store import ImageStore
from asynccontainer.isolators.filesystem import SANDBOX
from asynccontainer.linux.paths import make_in_root
from asynccontainer.spec import Spec
from asynccontainer.spec.problems import show

_FETCHES_FOR_A_USER = 8


class Sandboxes:
    def __init__(self, images: ImageStore) -> None:
        self._images = images
        self._turns = defaultdict[str, anyio.Semaphore](
            lambda: anyio.Semaphore(_FETCHES_FOR_A_USER)
        )

    def has(self, container: ManagedContainer) -> bool:
        return (container.folder.path / SANDBOX).exists()

    async def provide(self, container: ManagedContainer, environment: Mapping[str, str]) -> None:
        spec, member = container.record.spec, container.record.member
        sandbox, draft = container.folder.path / SANDBOX, container.folder.path / f"{SANDBOX}.part"
        try:
            await _discard(draft)
            container.folder.path.mkdir(0o700, exist_ok=True)
            _make_empty(draft, member)
            if spec.fetch:
                await self._fetch(container, draft, environment)
            if spec.sandbox_volumes:
                root = os.open(draft, os.O_PATH)
                await run_as(member, lambda: _make_sources(root, spec))
            if spec.containerizer != "native":
                await anyio.to_thread.run_sync(_open_to_all, draft, abandon_on_cancel=True)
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
        access = self._images.access(environment, container.record.member)
        turns = self._turns[container.record.owner]
        if not turns.value:
            container.note = (
                "waiting to fetch its files: its owner's other fetches must finish first"
            )
            container.changed.fire()
        async with turns:
            if container.note:
                container.note = None
                container.changed.fire()
            await fetch_into(draft, container.record.spec.fetch, access)


async def _discard(draft: Path) -> None:
    if draft.exists():
        await anyio.to_thread.run_sync(remove_any_tree, draft, abandon_on_cancel=True)


def _make_empty(draft: Path, member: Member | None) -> None:
    draft.mkdir()
    draft.chmod(0o755)  # Whatever the umask.
    if member:
        os.chown(draft, member.uid, member.gid)


def _make_sources(root: int, spec: Spec) -> None:
    """It closes `root`, since a cancellation does not wait for it."""
    try:
        for volume in spec.sandbox_volumes:
            try:
                os.close(make_in_root(root, volume.source))
            except OSError as error:  # A fetched file may be in the way, which no wait cures.
                text = f"cannot make {show(volume.source)} in the sandbox: {error.strerror}"
                raise error_for(error, text) from None
    finally:
        os.close(root)


def _open_to_all(draft: Path) -> None:
    """Only Docker knows its container's user. The folder above keeps the host's users out."""
    for folder, _, names in os.walk(draft):
        os.chmod(folder, 0o777)
        for path in (os.path.join(folder, name) for name in names):
            if stat.S_ISREG(mode := os.lstat(path).st_mode):
                os.chmod(path, 0o777 if mode & 0o111 else 0o666)
