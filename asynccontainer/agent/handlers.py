"""What all of an agent's methods are made of."""

import asyncio
import binascii
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import NSIG
from typing import Annotated, Any, Protocol, TypeVar

import anyio.to_thread
import msgspec
from msgspec import Meta

from asynccontainer.agent.authentication import MemberView
from asynccontainer.agent.rate_limits import RateLimit
from asynccontainer.auth.principal import ROOT, Member, Principal, home_of
from asynccontainer.engine.engine import Engine
from asynccontainer.engine.logs import Reader
from asynccontainer.engine.service import LocalService
from asynccontainer.errors import Error, NotFoundError, SettingsError, SpecError
from asynccontainer.protocol import frames
from asynccontainer.protocol.connection import AsyncConnection
from asynccontainer.protocol.methods import Lifetime
from asynccontainer.protocol.refusals import with_pool
from asynccontainer.spec import Spec, decode_spec, parse_spec
from asynccontainer.spec.execs import parse_exec
from asynccontainer.spec.formats import (
    mesos as mesos,  # Not importable later, with a member's rights.
)
from asynccontainer.spec.images import parse_reference
from asynccontainer.spec.problems import show
from asynccontainer.status import Image, LogChunk, State, Status

_T = TypeVar("_T")


class Agent(Protocol):
    @property
    def engine(self) -> Engine: ...

    async def receive(self, pid: int, stated: dict[str, str]) -> str | None: ...

    def check_may_leave(self, takeover: bool) -> None: ...

    def leave(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One request's surroundings. `pid` is the caller's, or 0 outside our pid namespace."""

    agent: Agent
    link: AsyncConnection
    pid: int
    principal: Principal
    # Only a member has one.
    rate_limit: RateLimit | None = None
    # Why this caller may not ask for GPUs now.
    gpu_refusal: str | None = None

    @property
    def service(self) -> LocalService:
        return LocalService(self.agent.engine, self.principal)

    async def read(self, work: Callable[[], _T]) -> _T:
        """Parse what the caller sent. That looks at its paths, and a file server may hang."""
        if not isinstance(self.principal, Member) or self.rate_limit is None:
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
        home = await self.rate_limit.in_thread(ROOT, partial(home_of, self.principal))
        return await self.rate_limit.in_thread(
            self.principal, partial(MemberView(home or "/").run, work)
        )

    async def send(self, kind: int, value: object) -> None:
        await self.link.send(frames.json_frame(kind, msgspec.to_builtins(value)))
        if self.rate_limit and kind == frames.STATUS:
            await self.rate_limit.give_way()


class Method(msgspec.Struct, forbid_unknown_fields=True):
    async def serve(self, call: Call) -> None:
        await call.send(frames.ACCEPTED, await self.pin(call))
        result = await self.perform(call)
        if isinstance(result, socket.socket):
            with result:  # The client gets a copy.
                await call.link.send(frames.json_frame(frames.RESULT, None), result)
        else:
            await call.send(frames.RESULT, result)

    async def pin(self, call: Call) -> dict[str, object]:
        """The parameters that a repeat of this request must change to mean the same."""
        return {}

    async def perform(self, call: Call) -> object:
        raise NotImplementedError


class OnContainer(Method):
    ref: str

    async def pin(self, call: Call) -> dict[str, object]:
        # By the time of a repeat, a name may belong to a newer container.
        self.ref = (await call.service.status(self.ref)).id
        return {"ref": self.ref}


_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class _Reading(OnContainer):
    offset: _Count = 0
    tail: _Count | None = None

    @asynccontextmanager
    async def _holding(self, call: Call) -> AsyncIterator[Reader]:
        """Have the container wait for this client, until it hangs up or its process ends."""
        reader = await call.service.reader(self.ref, call.pid, self.offset)
        try:
            yield reader
        except BaseException:
            if call.link.has_hung_up():
                reader.leave()
            else:
                reader.interrupt()
            raise
        reader.finish()

    async def _send_log(
        self, call: Call, reader: Reader | None, *, follow: bool, since: float = 0
    ) -> None:
        """Send the tail, or what follows the offset."""
        chunks = call.service.logs(self.ref, offset=self.offset, tail=self.tail, follow=follow)
        async with aclosing(chunks):
            async for chunk in chunks:
                self.offset = chunk.offset
                if not chunk.data:
                    await self._notice_change(call)
                elif chunk.time >= since:
                    await call.link.send(_frame(chunk))
                if reader:
                    reader.move(chunk.offset)
                # A long log and a quick reader would starve the others.
                await (call.rate_limit.give_way() if call.rate_limit else asyncio.sleep(0))

    async def _send_tail(self, call: Call, reader: Reader | None, since: float = 0) -> None:
        """Even an empty tail gives an offset, or a repeat would miss what was printed since."""
        if self.tail is not None:
            await self._send_log(call, reader, follow=False, since=since)
            self.tail = None
            await call.link.send(frames.output_frame("stdout", b"", 0, self.offset))

    async def _notice_change(self, call: Call) -> None:
        """The output may have begun to wait for the disk."""


def _frame(chunk: LogChunk) -> bytes:
    return frames.output_frame(chunk.stream, chunk.data, chunk.time, chunk.offset, chunk.is_gap)


class Logs(_Reading):
    follow: bool = False
    since: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    hold: bool = False

    async def perform(self, call: Call) -> None:
        async with self._holding(call) if self.hold else nullcontext() as reader:
            if self.follow:
                await self._send_tail(call, reader, self.since or 0)
            await self._send_log(call, reader, follow=self.follow, since=self.since or 0)


class Attach(_Reading):
    async def perform(self, call: Call) -> Status:
        # One watch from start to end gives the final status even if somebody removes the container.
        async with (
            self._holding(call) as reader,
            aclosing(call.service.changes(self.ref)) as changes,
        ):
            await self._send_tail(call, reader)
            status = await anext(changes)
            while status.state != State.TERMINATED:
                await call.send(frames.STATUS, status)
                if status.state == State.RUNNING or status.restarts:
                    break
                status = await anext(changes)
            await self._send_log(call, reader, follow=True)
            while status.state != State.TERMINATED:
                status = await anext(changes)
        return status

    async def _notice_change(self, call: Call) -> None:
        with suppress(NotFoundError):
            status = await call.service.status(self.ref)
            if self.tail is None and status.state == State.RUNNING and status.message:
                await call.send(frames.STATUS, status)


class Exec(OnContainer):
    request: dict[str, Any]

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.exec(self.ref, parse_exec(self.request))


class Input(OnContainer):
    once: bool = False

    async def perform(self, call: Call) -> socket.socket:
        return await call.service.input(self.ref, self.once)


_Cells = Annotated[int, Meta(ge=0, le=0xFFFF)]
# What a path or a flag can hold: no NUL, and only the surrogates that stand for raw bytes.
_Text = Annotated[str, Meta(pattern=r"\A[^\x00\ud800-\udc7f\udd00-\udfff]*\Z")]
_Environment = dict[Annotated[str, Meta(pattern=r"\A[^\x00=]+\Z")], _Text]


class SpecFile(msgspec.Struct, forbid_unknown_fields=True):
    data: str
    base: _Text
    origin: str

    def decode(self) -> Spec:
        try:
            raw = binascii.a2b_base64(self.data, strict_mode=True)
        except ValueError:
            raise Error("bad request: the spec file's data is not Base64") from None
        return decode_spec(raw, Path(self.base), self.origin)


class Submit(Method):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]
    spec: dict[str, Any] | None = None
    file: SpecFile | None = None
    name: str | None = None
    stdin: bool = False
    tty: bool = False
    attached: bool = False
    window: tuple[_Cells, _Cells] | None = None
    lifetime: Lifetime = "kept"
    environment: _Environment = msgspec.field(default_factory=dict)

    async def perform(self, call: Call) -> Status:
        if self.lifetime != "kept" and not call.pid:
            raise Error(
                "the agent cannot watch a caller outside its pid namespace; "
                "launch the container, and remove it yourself"
            )
        try:
            spec = await call.read(self._read)
        except SpecError as error:
            raise await with_pool(error, call.service) from None
        if spec.resources.gpus and call.gpu_refusal:
            raise SettingsError(call.gpu_refusal)
        return await self._submit(call, spec)

    async def _submit(self, call: Call, spec: Spec) -> Status:
        return await call.service.submit(
            spec,
            id=self.id,
            lifetime=self.lifetime,
            caller=call.pid or None,
            environment=self.environment,
            attached=self.attached,
            window=self.window,
        )

    def _read(self) -> Spec:
        if self.file is not None and self.spec is None:
            spec = self.file.decode()
        elif self.spec is not None and self.file is None:
            spec = parse_spec(self.spec, Path("/"))
        else:
            raise Error("bad request: submit takes either spec or file")
        changes: dict[str, object] = {key: True for key in ("stdin", "tty") if getattr(self, key)}
        if self.name is not None:
            changes["name"] = self.name
        return parse_spec(msgspec.structs.replace(spec, **changes)) if changes else spec


class Resubmit(Submit):
    async def _submit(self, call: Call, spec: Spec) -> Status:
        await call.service.status(self.id)  # One that was removed meanwhile must not come back.
        return await super()._submit(call, spec)


class Launched(OnContainer):
    progress: bool = False

    async def perform(self, call: Call) -> Status:
        if self.progress:
            async with aclosing(call.service.changes(self.ref)) as changes:
                while (status := await anext(changes)).state == State.PROVISIONING:
                    await call.send(frames.STATUS, status)
            if status.state == State.TERMINATED:
                return status  # It may have been removed since.
        return await call.service.launched(self.ref)


class GetStatus(OnContainer):
    async def perform(self, call: Call) -> Status:
        return await call.service.status(self.ref)


class Changes(OnContainer):
    async def perform(self, call: Call) -> None:
        async with aclosing(call.service.changes(self.ref)) as changes:
            async for status in changes:
                await call.send(frames.STATUS, status)


class Wait(OnContainer):
    async def perform(self, call: Call) -> Status:
        return await call.service.wait(self.ref)


class Stop(OnContainer):
    grace: Annotated[float, Meta(ge=0, le=1e18)] | None = None

    async def perform(self, call: Call) -> Status:
        return await call.service.stop(self.ref, self.grace)


class Cancel(Method):
    refs: list[str]

    async def perform(self, call: Call) -> list[str]:
        return await call.service.cancel(self.refs)


class Kill(OnContainer):
    signal: Annotated[int, Meta(ge=1, lt=NSIG)]
    forwarded: bool = False

    async def perform(self, call: Call) -> None:
        await call.service.kill(self.ref, self.signal, self.forwarded)


class Files(OnContainer):
    async def perform(self, call: Call) -> socket.socket:
        return await call.service.files(self.ref)


class Remove(OnContainer):
    force: bool = False

    async def perform(self, call: Call) -> None:
        await call.service.remove(self.ref, self.force)


class Prune(Method):
    all_images: bool = False
    all_users: bool = False
    older_than: Annotated[float, Meta(ge=0, le=1e18)] | None = None
    dry_run: bool = False

    async def perform(self, call: Call) -> object:
        return await call.service.prune(
            self.all_images,
            all_users=self.all_users,
            older_than=self.older_than,
            dry_run=self.dry_run,
        )


class Containers(Method):
    all: bool = False

    async def perform(self, call: Call) -> object:
        return await call.service.containers(self.all)


class Stats(OnContainer):
    async def perform(self, call: Call) -> object:
        return await call.service.stats(self.ref)


class LastEvent(Method):
    before: Annotated[float, Meta(ge=0, le=1e11)] | None = None

    async def perform(self, call: Call) -> int:
        return await call.service.last_event(self.before)


class Events(Method):
    after: Annotated[int, Meta(ge=0, lt=1 << 62)]
    follow: bool = True

    async def perform(self, call: Call) -> None:
        async with aclosing(call.service.events(self.after, follow=self.follow)) as events:
            async for event in events:
                await call.send(frames.STATUS, event)


class Gpus(Method):
    async def perform(self, call: Call) -> object:
        return await call.service.gpus()


class GpuQueue(Method):
    async def perform(self, call: Call) -> object:
        return await call.service.gpu_queue()


class GetUsage(Method):
    # Enough for a century of days.
    borders: Annotated[list[Annotated[float, Meta(ge=0, le=1e11)]], Meta(max_length=40_000)]

    async def perform(self, call: Call) -> object:
        return await call.service.usage(self.borders)


class DrainGpus(Method):
    gpus: Annotated[list[_Text], Meta(max_length=1024)]
    drained: bool

    async def perform(self, call: Call) -> None:
        await call.service.drain_gpus(self.gpus, drained=self.drained)


class Pull(Method):
    image: _Text
    environment: _Environment = msgspec.field(default_factory=dict)

    async def perform(self, call: Call) -> Image:
        reference = await call.read(lambda: parse_reference(self.image, Path("/")))
        steps = call.service.pull(str(reference), environment=self.environment)
        async with aclosing(steps):
            while not isinstance(step := await anext(steps), Image):
                await call.send(frames.PROGRESS, step)
        return step


class Images(Method):
    async def perform(self, call: Call) -> object:
        return await call.service.images()


class RemoveImage(Method):
    ref: _Text

    async def perform(self, call: Call) -> int:
        return await call.service.remove_image(self.ref)


class Shutdown(Method):
    takeover: bool = False

    async def serve(self, call: Call) -> None:
        call.agent.check_may_leave(self.takeover)
        await super().serve(call)
        call.agent.leave()  # Only now, or the answer would be cut off.

    async def perform(self, call: Call) -> None:
        return None


METHODS: dict[str, type[Method]] = {
    "submit": Submit,
    "resubmit": Resubmit,
    "launched": Launched,
    "status": GetStatus,
    "changes": Changes,
    "wait": Wait,
    "logs": Logs,
    "attach": Attach,
    "exec": Exec,
    "input": Input,
    "stop": Stop,
    "cancel": Cancel,
    "kill": Kill,
    "files": Files,
    "remove": Remove,
    "prune": Prune,
    "containers": Containers,
    "stats": Stats,
    "last_event": LastEvent,
    "events": Events,
    "gpus": Gpus,
    "gpu_queue": GpuQueue,
    "usage": GetUsage,
    "drain_gpus": DrainGpus,
    "pull": Pull,
    "images": Images,
    "remove_image": RemoveImage,
    "shutdown": Shutdown,
}

# Any other is root's alone, so a new method is closed until somebody has thought about it.
_FOR_MEMBERS = frozenset(
    (
        *("submit", "resubmit", "launched", "status", "changes", "wait", "logs", "attach"),
        *("exec", "input", "stop", "kill", "files", "remove", "prune", "containers", "stats"),
        "cancel",
        *("last_event", "events", "gpus", "gpu_queue", "pull", "images", "remove_image", "usage"),
    )
)


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    params: dict[str, Any] = {}
    settings: dict[str, _Text] = {}


def read_request(
    kind: int, payload: bytes, *, by_member: bool = False
) -> tuple[Method, dict[str, str]]:
    """What a client's frame asks for, and the settings that the client expects."""
    if kind != frames.REQUEST:
        raise Error("bad request: a connection must begin with a request frame")
    try:
        request = msgspec.convert(frames.read_json(payload), _Request)
        if request.method not in METHODS:
            raise Error(
                f"the agent has no method {show(request.method)}; "
                "if it is of an older release, end it with `asynccontainer agent stop`"
            )
        if by_member and request.method not in _FOR_MEMBERS:
            raise Error(f"only root may ask a shared agent for {show(request.method)}")
        return msgspec.convert(request.params, METHODS[request.method]), request.settings
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Error(f"bad request: {str(error)[:200]!r}") from None
