"""Giving a container its image and its sandbox, before it queues."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio

from asynccontainer.engine.job import Job
from asynccontainer.engine.room import Room
from asynccontainer.engine.storage.store import Store
from asynccontainer.errors import Error, HostError
from asynccontainer.images.catalog import StoredImage
from asynccontainer.images.config import apply_config, stop_signal
from asynccontainer.images.environment import without_secrets
from asynccontainer.images.patches import with_patches
from asynccontainer.images.sources import Unavailable
from asynccontainer.images.store import ImageStore, Pin, read_reference
from asynccontainer.spec.images import names_a_path
from asynccontainer.spec.problems import show
from asynccontainer.spec.sandbox import is_remote
from asynccontainer.status import Image, timestamp

if TYPE_CHECKING:
    from asynccontainer.engine.sandboxes import Sandboxes

# How long a download that an earlier engine began waits for its caller to submit it again.
_RETURN_SECONDS = 5


class Provisioner:
    def __init__(self, images: ImageStore, store: Store) -> None:
        self._images = images
        self._store = store
        self._room = Room()
        # Requests that are past their first attempt, for which an absent source is a passing fault.
        self._resumed: set[str] = set()

    def restore(self, job: Job) -> None:
        self._resumed.add(job.id)
        if job.record.image:
            self._give(job, job.record.image)

    def release(self, job: Job) -> None:
        self._resumed.discard(job.id)
        self._room.forget(job.id)
        self._images.unpin(job.id)

    async def take_from_store(self, job: Job) -> None:
        """Give a new request a stored image, if its pull policy is content with one."""
        record = job.record
        image = await self._look_up(job)
        if image and (image.has_all_keys or record.spec.pull == "never"):
            self._give(job, image)
        if job.environment is not None and (_lacks_image(job) or record.spec.fetch):
            record.environment = without_secrets(job.environment)

    async def provide(self, job: Job) -> None:
        """Give it its image and its sandbox. After a `HostError`, a later call may succeed."""
        try:
            await self._provide(job)
        except HostError:
            self._resumed.add(job.id)
            raise
        except Unavailable as error:
            raise (HostError if job.id in self._resumed else Error)(str(error)) from None
        finally:
            job.progress, job.note = [], None
        job.environment = job.record.environment = None

    async def _provide(self, job: Job) -> None:
        record, spec = job.record, job.record.spec
        if record.image and not self._images.is_whole(record.image):
            await self._give_up_image(job)
        if _lacks_image(job):
            await self._obtain_image(job)
            job.progress = []
            # So that it keeps these layers in the queue, under the next engine too.
            await job.save(self._store)
        if pin := record.image:
            roots = self._images.roots(pin)
            job.workload.layers = await with_patches(job.workload.spec, roots, record.member)
        if spec.sandbox and not self._sandboxes.has(job):
            downloads = any(is_remote(each.uri) for each in spec.fetch)
            content = record.owner, *(each.uri for each in spec.fetch)
            async with self._room.attempt(job.id, content, job.folder.path.parent):
                await _as_caller(job, "fetch", partial(self._sandboxes.provide, job), downloads)

    async def _give_up_image(self, job: Job) -> None:
        record = job.record
        await self._images.forget_lost_layers()
        if record.previous:  # Its files lie over those layers, and the name may have moved on.
            record.is_last_try = True
            raise Error("a layer of its image has gone from the image store\nLaunch it again.")
        self._images.unpin(job.id)
        self._resumed.add(job.id)
        record.image = None

    @cached_property
    def _sandboxes(self) -> "Sandboxes":
        from asynccontainer.engine.sandboxes import Sandboxes  # Few specs have one.

        return Sandboxes(self._images)

    async def _look_up(self, job: Job) -> StoredImage | None:
        spec = job.record.spec
        if not _lacks_image(job) or not spec.image or spec.pull == "always":
            return None
        member = job.record.member
        reference = await read_reference(spec.image, member)
        image = await self._images.look_up(reference, member, current=spec.pull == "missing")
        if not image and spec.pull == "never":
            raise Error(
                f'{show(spec.image)} is not in the store, and the spec says "pull": "never"\n'
                "Get it first, with `asynccontainer pull`."
            )
        return image

    async def _obtain_image(self, job: Job) -> None:
        record = job.record
        assert record.spec.image
        image = await self._look_up(job)
        if image and not image.has_all_keys and record.spec.pull != "never":
            reference = await read_reference(record.spec.image, record.member)
            environment = job.environment or record.environment or {}
            await self._images.reread_config(reference, image, environment, record.member)
            image = await self._look_up(job)
        if image:
            self._give(job, image)
        else:
            downloads = not names_a_path(record.spec.image)
            pull = partial(self._pull, job, record.spec.image)
            content = record.owner, record.spec.image
            async with self._room.attempt(job.id, content, self._images.path):
                await _as_caller(job, "pull", pull, downloads)

    async def _pull(self, job: Job, image: str, environment: Mapping[str, str]) -> None:
        member = job.record.member
        reference = await read_reference(image, member)
        waiting = f"waiting to pull {image}: its owner's other pulls must finish first"
        async with aclosing(self._images.pull(reference, environment, member)) as steps:
            async for step in steps:
                if isinstance(step, StoredImage):
                    self._give(job, step)
                else:
                    job.progress, job.note = step, None if step else waiting
                    job.changed.fire()

    def _give(self, job: Job, image: StoredImage | Pin) -> None:
        workload = job.workload
        workload.stop_signal = stop_signal(image.config)
        workload.spec = apply_config(job.record.spec, image.config)
        job.record.image = pin = self._images.pin(job.id, job.record.name, image, job.record.member)
        workload.layers = self._images.roots(pin)
        if not job.record.spec.fetch:
            job.environment = job.record.environment = None


async def _as_caller(
    job: Job, task: str, work: Callable[[Mapping[str, str]], Awaitable[None]], downloads: bool
) -> None:
    """Do it with the caller's environment, or with the stored part if an earlier engine had it."""
    if job.environment is None and downloads:
        with anyio.move_on_after(_RETURN_SECONDS):
            await job.changed.until(lambda: job.environment is not None)
    environment = job.environment
    try:
        await work((job.record.environment or {}) if environment is None else environment)
    except Error as error:
        if environment is not None or not downloads or isinstance(error, HostError):
            raise
        if job.environment is None:
            raise type(error)(
                f"{str(error).splitlines()[0]}\nThe agent restarted during the {task}, and keeps "
                "no secret from its caller's environment; if it needs one, launch it again."
            ) from None
        await work(job.environment)


def _lacks_image(job: Job) -> bool:
    """Docker keeps its own."""
    spec = job.record.spec
    return bool(spec.image) and not job.record.image and spec.containerizer == "native"


def describe(images: ImageStore, image: StoredImage, names: list[str], own_name: str) -> Image:
    """`own_name` is that of the engine's user."""
    return Image(
        id=image.id,
        names=names,
        digest=image.digest,
        size=images.size_of(image),
        pulled=timestamp(image.pulled),
        owner=image.owner or own_name,
    )
