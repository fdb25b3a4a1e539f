"""Reading stored images as tars: the caller's end of the socket that `export_images` gives.

    with ImageExport(client.call("export_images", images=["mine"])) as export:
        for image in export.images:
            image.config                   # the bytes whose digest is `image.id`
            for layer in image.layers:
                for piece in export.tar(layer): ...

All of it blocks, and needs no rights: a worker of the engine reads the store. The layers stay for
as long as the socket is open, even if their images are removed.
"""

import hashlib
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from asynccontainer.errors import Error
from asynccontainer.runtime.copy.wire import Broken, Wire


class ExportedLayer(NamedTuple):
    """The digest and the size of a layer's uncompressed tar."""

    diff_id: str
    size: int


class ExportedImage(NamedTuple):
    """A stored image as others get it."""

    # The canonical name by which it was asked for. None for an id, or for a path or a digest.
    name: str | None
    # Its JSON config, whose `diff_ids` are those of `layers`.
    config: bytes
    # The lowest comes first. One layer may appear more than once.
    layers: tuple[ExportedLayer, ...]

    @property
    def id(self) -> str:
        """The digest of its config. It differs from the stored id if a layer was packed anew."""
        return f"sha256:{hashlib.sha256(self.config).hexdigest()}"


class ImageExport:
    """The `images` that were asked for, in that order, and their layers. It owns the socket."""

    def __init__(self, worker: socket.socket) -> None:
        self._worker = worker
        self._wire = Wire(worker)
        self._unread: Iterator[bytes] = iter(())
        try:
            with explained("export"):
                self.images = [self._image() for _ in range(self._wire.receive()["count"])]
        except BaseException:
            worker.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._worker.close()

    def tar(self, layer: ExportedLayer) -> Iterator[bytes]:
        """A layer's tar in small pieces. It raises at the end if they do not match the `diff_id`.

        Layers may be read in any order and again, but one at a time: this ends the last iterator.
        """
        with explained("export"):
            for _ in self._unread:
                pass
            self._wire.send("layer", diff_id=layer.diff_id)
            self._unread = pieces = self._wire.receive_pieces()
            for piece in pieces:  # noqa: UP028 (`yield from` would close it with this generator.)
                yield piece

    def _image(self) -> ExportedImage:
        found = self._wire.receive()
        layers = tuple(ExportedLayer(*each) for each in found["layers"])
        return ExportedImage(found["name"], b"".join(self._wire.receive_pieces()), layers)


@contextmanager
def explained(task: str) -> Iterator[None]:
    """Name the task in the error for a worker that has gone."""
    try:
        yield
    except Broken:
        raise Error(f"the {task} was cut short, since the engine ended; run it again") from None
