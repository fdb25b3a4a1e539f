"""The engine, as an ordinary user of root's agent sees it."""

import socket
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING

from asynccontainer.auth import permissions
from asynccontainer.auth.principal import Member
from asynccontainer.engine.index import ContainerIndex
from asynccontainer.errors import Error
from asynccontainer.protocol.methods import Lifetime
from asynccontainer.spec import Spec
from asynccontainer.spec.execs import ExecRequest
from asynccontainer.status import (
    Event,
    Gpu,
    GpuTime,
    Image,
    LayerProgress,
    LogChunk,
    Pruned,
    Status,
    Usage,
)

if TYPE_CHECKING:
    from asynccontainer.engine.engine import Engine


class MemberService:
    """A `Service`. Nothing is forwarded by default, so a new method of the engine is root's alone.

    Nothing may be awaited between `_own` and the engine's look-up: the id could change hands.
    """

    def __init__(self, engine: "Engine", index: ContainerIndex, member: Member) -> None:
        self._engine, self._index, self._member = engine, index, member

    def _own(self, ref: str) -> str:
        return self._index.find(ref, self._member.uid).id

    async def submit(
        self,
        spec: Spec,
        *,
        id: str,
        lifetime: Lifetime = "kept",
        caller: int | None = None,
        environment: Mapping[str, str] = {},
        attached: bool = False,
        window: tuple[int, int] | None = None,
    ) -> Status:
        return await self._engine.submit(
            spec,
            id=id,
            lifetime=lifetime,
            caller=caller,
            environment=environment,
            attached=attached,
            window=window,
            member=self._member,
        )

    async def launched(self, ref: str) -> Status:
        return await self._engine.launched(self._own(ref))

    async def status(self, ref: str) -> Status:
        return await self._engine.status(self._own(ref))

    async def changes(self, ref: str) -> AsyncGenerator[Status, None]:
        async with aclosing(self._engine.changes(self._own(ref))) as changes:
            async for status in changes:
                yield status

    async def wait(self, ref: str) -> Status:
        return await self._engine.wait(self._own(ref))

    async def logs(
        self,
        ref: str,
        *,
        offset: int = 0,
        follow: bool = False,
        tail: int | None = None,
        hold: bool = False,
        since: float | None = None,
    ) -> AsyncGenerator[LogChunk, None]:
        chunks = self._engine.logs(
            self._own(ref), offset=offset, follow=follow, tail=tail, hold=hold, since=since
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def exec(self, ref: str, request: ExecRequest) -> socket.socket:
        permissions.check_exec(request)
        return await self._engine.exec(self._own(ref), request)

    async def input(self, ref: str, once: bool) -> socket.socket:
        return await self._engine.input(self._own(ref), once)

    async def stop(self, ref: str, grace: float | None = None) -> Status:
        return await self._engine.stop(self._own(ref), grace)

    async def cancel(self, refs: list[str]) -> list[str]:
        return await self._engine.cancel(refs, member=self._member)

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        await self._engine.kill(self._own(ref), signal, forwarded)

    async def files(self, ref: str) -> socket.socket:
        return await self._engine.files(self._own(ref))

    async def remove(self, ref: str, force: bool = False) -> None:
        await self._engine.remove(self._own(ref), force)

    async def stats(self, ref: str) -> Usage:
        return await self._engine.stats(self._own(ref))

    async def prune(
        self,
        all_images: bool = False,
        *,
        all_users: bool = False,
        older_than: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        return await self._engine.prune(
            all_images,
            all_users=all_users,
            older_than=older_than,
            dry_run=dry_run,
            member=self._member,
        )

    async def containers(self, all: bool = False) -> list[Status]:
        return await self._engine.containers(all, member=self._member)

    async def last_event(self, before: float | None = None) -> int:
        return await self._engine.last_event(before)

    def events(self, after: int, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        return self._engine.events(after, follow=follow, member=self._member)

    async def gpus(self) -> list[Gpu]:
        return await self._engine.gpus(member=self._member)

    async def usage(self, borders: list[float]) -> list[GpuTime]:
        return await self._engine.usage(borders)

    async def gpu_queue(self) -> list[Status]:
        return await self._engine.gpu_queue(member=self._member)

    async def drain_gpus(self, gpus: list[str], *, drained: bool) -> None:
        raise Error(f"only root may {'drain' if drained else 'resume'} the GPUs of a shared agent")

    def pull(
        self, image: str, *, environment: Mapping[str, str] = {}
    ) -> AsyncGenerator[list[LayerProgress] | Image, None]:
        return self._engine.pull(image, environment=environment, member=self._member)

    async def images(self) -> list[Image]:
        return await self._engine.images(member=self._member)

    async def remove_image(self, ref: str) -> int:
        return await self._engine.remove_image(ref, member=self._member)
