"""One pull, which any number of callers may wait for. A user's pulls share their work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import anyio

from asynccontainer.errors import Error
from asynccontainer.images import disk
from asynccontainer.images.catalog import StoredImage
from asynccontainer.images.layer_store import LayerStore
from asynccontainer.images.sources import Access, ImageLayer, ResolvedImage
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.spawning import ImageWorker, spawn_worker
from asynccontainer.spec.images import Reference
from asynccontainer.spec.problems import show
from asynccontainer.status import LayerProgress
from asynccontainer.tasks import Notifier, open_tasks

# The limit on an image's layers together, as downloaded and as unpacked.
MAX_IMAGE_SIZE = 512 << 30


@dataclass(eq=False)
class LayerFetch:
    """A layer on its way to the layer store. If its owner gives up, a follower starts it again."""

    owner: "ImagePull"
    # None if the layer is already stored, and is read only as proof.
    directory: str | None
    size: int
    done: int | None = None
    followers: set["ImagePull"] = field(default_factory=set)

    def notify(self) -> None:
        """Wake every pull that waits for this layer."""
        for pull in (self.owner, *self.followers):
            pull.changed.fire()


class LayerFetches(dict[str, LayerFetch]):
    """One user's layer fetches, by `diff_id`. Nobody follows another user's, which may stall.

    Anyone can write a layer's digest into a manifest, and a member's proxy can pose as any
    registry. So a member gets a stored layer only once its own source has given the bytes.
    `proven` has those layers, and is None for a user who needs no proof.
    """

    def __init__(self, proven: set[str] | None) -> None:
        super().__init__()
        self._proven = proven

    def prove(self, *diff_ids: str) -> None:
        """Note that this user's source has given the layers' bytes."""
        if self._proven is not None:
            self._proven.update(diff_ids)

    def is_proven(self, diff_id: str) -> bool:
        """Whether this user may have a stored layer."""
        return self._proven is None or diff_id in self._proven


class ImagePull:
    """One pull of one image, and its progress. Cancelling `scope` aborts it."""

    def __init__(
        self, reference: Reference, access: Access, layer_store: LayerStore, fetches: LayerFetches
    ) -> None:
        self.reference = reference
        self.access = access
        # The image's layers by `diff_id`. None of them may be removed while the pull lasts.
        self.layers: dict[str, ImageLayer] = {}
        # The layers that its user did not have at first.
        self.lacked: set[str] = set()
        self.waits_for_slot = False
        self.outcome: StoredImage | Error | None = None
        self.watchers = 0
        # The pull itself and its watchers wait on this.
        self.changed = Notifier()
        self.scope = anyio.CancelScope()
        self._layer_store = layer_store
        self._fetches = fetches

    def progress(self) -> list[LayerProgress]:
        """How far each layer has come."""
        return [self._progress(layer) for layer in self.layers.values()]

    async def fetch(self, known: ResolvedImage | None) -> ResolvedImage:
        """Put all of the image's layers in the layer store."""
        store = str(self._layer_store.path)
        with self._claiming():
            async with spawn_worker("pull") as worker:
                worker.send(messages.Resolve(self.reference, self.access, store, known))
                found = await worker.receive()
                assert isinstance(found, messages.FoundImage)
                self._want(found.image.layers, show(str(self.reference)))
                await self._gather(worker)
                return found.image

    async def load(self, client: int) -> list[tuple[ResolvedImage, list[str]]]:
        """Like `fetch`, for each image of an archive that comes over a socket. Gives names too."""
        with self._claiming():
            async with spawn_worker("pull", [client]) as worker:
                worker.send(messages.Load(client, self.access, str(self._layer_store.path)))
                found = await worker.receive()
                assert isinstance(found, messages.FoundImages)
                self._want([each for image, _ in found.images for each in image.layers], "it")
                await self._gather(worker)
                return found.images

    def _want(self, wanted: Sequence[ImageLayer], subject: str) -> None:
        layers = {layer.diff_id: layer for layer in wanted}
        self._check_size(sum(layer.size for layer in layers.values()))
        self.layers, self.lacked = layers, {each for each in layers if not self._has(each)}
        size = sum(layers[each].size for each in layers.keys() - self._layer_store.layers.keys())
        disk.check_could_fit(self._layer_store.path, size, subject)

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        """Give up this pull's unfinished layers when the block ends."""
        try:
            yield
        finally:
            for diff_id, fetch in list(self._fetches.items()):
                fetch.followers.discard(self)
                if fetch.owner is self:
                    del self._fetches[diff_id]
                    if fetch.directory:
                        self._layer_store.abandon(fetch.directory)
                    fetch.notify()

    def _has(self, diff_id: str) -> bool:
        return diff_id in self._layer_store.layers and self._fetches.is_proven(diff_id)

    async def _gather(self, worker: ImageWorker) -> None:
        async with open_tasks() as tasks:
            listener = tasks.start(self._listen(worker))
            listener.outcome.add_done_callback(lambda _: self.changed.fire())
            self.changed.fire()
            while self._claim(worker):
                if listener.done():
                    listener.outcome.result()
                await self.changed.next()

    def _claim(self, worker: ImageWorker) -> bool:
        """Request or follow each layer that is missing. False once none is."""
        stored = self._layer_store.layers
        size = sum(stored[each].size for each in self.layers if self._has(each))
        self._check_size(size)
        missing = [layer for each, layer in self.layers.items() if not self._has(each)]
        # The largest layer decides when the pull ends, so it starts first.
        for layer in sorted(missing, key=lambda layer: -layer.size):
            if fetch := self._fetches.get(layer.diff_id):
                if fetch.owner is not self:
                    fetch.followers.add(self)
            else:
                is_stored = layer.diff_id in stored
                directory = None if is_stored else self._layer_store.draft(layer.diff_id)
                self._fetches[layer.diff_id] = LayerFetch(self, directory, layer.size)
                worker.send(messages.Unpack(layer, directory, MAX_IMAGE_SIZE - size))
        return bool(missing)

    async def _listen(self, worker: ImageWorker) -> None:
        while True:
            match await worker.receive():
                case messages.Read(diff_id, done):
                    self._fetches[diff_id].done = done
                    self._fetches[diff_id].notify()
                case messages.Unpacked(diff_id, size):
                    if directory := self._fetches[diff_id].directory:
                        self._layer_store.commit(diff_id, directory, size)
                    self._fetches.prove(diff_id)
                    self._fetches.pop(diff_id).notify()

    def _check_size(self, size: int) -> None:
        if size > MAX_IMAGE_SIZE:
            raise Error(
                f"{show(str(self.reference))} is over the limit of {MAX_IMAGE_SIZE / 2**30:g} GiB "
                "for an image; put its data in a volume"
            )

    def _progress(self, layer: ImageLayer) -> LayerProgress:
        state: Literal["waiting", "pulling", "done", "stored"] = "waiting"
        done = 0
        if layer.diff_id not in self.lacked:
            state = "stored"
        elif self._has(layer.diff_id):
            state, done = "done", layer.size
        elif (fetch := self._fetches.get(layer.diff_id)) and fetch.done is not None:
            # Another image's copy of the layer may be compressed differently.
            state, done = "pulling", fetch.done * layer.size // max(fetch.size, 1)
        digest = layer.digest or layer.diff_id
        return LayerProgress(digest=digest, size=layer.size, done=done, state=state)
