"""What an engine does for its callers, in this process or across a socket."""

import socket
from collections.abc import AsyncGenerator, Mapping
from typing import Literal, Protocol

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

# kept: stays until somebody removes it.
# removed: goes once it has ended and its caller has too, so that the caller misses no output.
# tied: is killed and removed when its caller ends.
Lifetime = Literal["kept", "removed", "tied"]


class Service(Protocol):
    """`ref` is an id, a unique prefix of one, or a name. Cancelling a call never undoes it."""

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
        """Record a container durably. The same `id` (12 hex digits) again changes nothing.

        `caller` is a pid. A request that is refused raises, and leaves no record.
        `environment` is the caller's, for a pull's credentials and proxies. It is never stored.
        `attached` announces a reader with `hold`. `window` is its terminal's rows and columns.
        """

    async def launched(self, ref: str) -> Status:
        """Wait until it runs, has ended, or has to wait in the queue."""

    async def status(self, ref: str) -> Status: ...

    def changes(self, ref: str) -> AsyncGenerator[Status, None]:
        """The status now and after each change, until it is terminated. Some may be skipped."""

    async def wait(self, ref: str) -> Status: ...

    def logs(
        self,
        ref: str,
        *,
        offset: int = 0,
        follow: bool = False,
        tail: int | None = None,
        hold: bool = False,
        since: float | None = None,
    ) -> AsyncGenerator[LogChunk, None]:
        """Output from `offset`, or its last `tail` lines; with `follow`, until it is terminated.

        With `hold`, the container waits for this reader rather than overwrite what it has not read.
        """

    async def exec(self, ref: str, request: ExecRequest) -> socket.socket:
        """Start a command in a running container, and give its exec channel."""

    async def input(self, ref: str, once: bool) -> socket.socket:
        """The socket says `input` with its pipe or terminal. With `once`, a pipe is given away."""

    async def stop(self, ref: str, grace: float | None = None) -> Status: ...

    async def cancel(self, refs: list[str]) -> list[str]:
        """In one step, stop those whose command is not running, and give their refs.

        Stopping them one by one would start each in the place of the last. It skips unknown refs.
        """

    async def kill(self, ref: str, signal: int, forwarded: bool = False) -> None:
        """With `forwarded`, an attached client got the signal, so no restart follows its end."""

    async def files(self, ref: str) -> socket.socket:
        """A socket for one request to a worker among its files (`runtime.copy.client`)."""

    async def remove(self, ref: str, force: bool = False) -> None: ...

    async def prune(
        self,
        all_images: bool = False,
        *,
        all_users: bool = False,
        older_than: float | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Remove the caller's terminated containers that nobody still reads, then what is unused in
        the image store: layers, and images without a name, or with `all_images` any.
        """

    async def containers(self, all: bool = False) -> list[Status]:
        """The live containers, or all of them, oldest first."""

    async def stats(self, ref: str) -> Usage: ...

    async def last_event(self, before: float | None = None) -> int:
        """The number of the last event, or of the last before that Unix time. 0 if none."""

    def events(self, after: int, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        """The events with higher numbers than `after`; with 0, all that are kept."""

    async def gpus(self) -> list[Gpu]: ...

    async def gpu_queue(self) -> list[Status]: ...

    async def usage(self, borders: list[float]) -> list[GpuTime]:
        """Each user's GPU time from each of these ascending Unix times to the next."""

    async def drain_gpus(self, gpus: list[str], *, drained: bool) -> None:
        """Take GPUs out of the pool or put them back, each by its index or UUID. All or none."""

    def pull(
        self, image: str, *, environment: Mapping[str, str] = {}
    ) -> AsyncGenerator[list[LayerProgress] | Image, None]:
        """Snapshots of the progress, then the image. `image` is a canonical reference.

        Closing the generator ends the pull, unless somebody else waits for it too.
        """

    async def images(self) -> list[Image]:
        """The stored images, newest first."""

    async def remove_image(self, ref: str) -> int:
        """By name, id or prefix, unless a container uses it. Gives the bytes freed."""
