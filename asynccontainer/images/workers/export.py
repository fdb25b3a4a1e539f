"""The process that turns stored layers into tars for one client. `images.export` is its peer."""

import hashlib
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from asynccontainer.errors import Error
from asynccontainer.images import disk
from asynccontainer.images.documents import with_diff_ids
from asynccontainer.images.export import ExportedLayer
from asynccontainer.images.layers import recipe
from asynccontainer.images.layers.packing import Packer
from asynccontainer.images.layers.streams import gathered
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.entry import enter
from asynccontainer.runtime.copy.wire import PIECE, Wire, garbled


def main(engine_pid: str, user_namespace: str | None = None) -> None:
    """Serve one `Export`, until the client hangs up."""
    enter(engine_pid, user_namespace)
    request = messages.decode(sys.stdin.buffer.readline(), messages.Export)
    wire = Wire(socket.socket(fileno=request.client))
    try:
        _serve(wire, request)
    except Exception as error:
        text = str(error) if isinstance(error, Error) else f"cannot read the image store: {error}"
        with suppress(Error):
            wire.send("failed", text=text)


def _serve(wire: Wire, request: messages.Export) -> None:
    measured = {each: _measure(each, Path(path)) for each, path in request.directories.items()}
    wire.send("images", count=len(request.images))
    for image in request.images:
        layers = [measured[each] for each in image.layers]
        config, diff_ids = image.document, tuple(layer.diff_id for layer in layers)
        if diff_ids != image.layers:
            config = with_diff_ids(config, diff_ids)
        wire.send("image", name=image.name, layers=layers)
        wire.send_pieces(_pieces([config.encode()]))
    offered = {layer.diff_id: Path(request.directories[each]) for each, layer in measured.items()}
    while True:
        match wire.receive():
            case {"kind": "layer", "diff_id": str(diff_id)} if diff_id in offered:
                wire.send_pieces(_pieces(_verified(_tar(offered[diff_id]), diff_id)))
            case _:
                raise garbled()


def _measure(diff_id: str, directory: Path) -> ExportedLayer:
    """A layer without a recipe is packed anew, and so gets another `diff_id`."""
    size = recipe.tar_size(directory / disk.RECIPE)
    if size is not None:
        return ExportedLayer(diff_id, size)
    digest, size = hashlib.sha256(), 0
    for piece in _tar(directory):
        digest.update(piece)
        size += len(piece)
    return ExportedLayer(f"sha256:{digest.hexdigest()}", size)


def _tar(directory: Path) -> Iterator[bytes]:
    if recipe.tar_size(directory / disk.RECIPE) is None:
        return gathered(Packer(directory / disk.ROOT))
    return gathered(recipe.replay(directory / disk.RECIPE, directory / disk.ROOT))


def _verified(tar: Iterator[bytes], diff_id: str) -> Iterator[bytes]:
    digest = hashlib.new(diff_id.partition(":")[0])
    for piece in tar:
        digest.update(piece)
        yield piece
    if f"{digest.name}:{digest.hexdigest()}" != diff_id:
        raise Error(
            f"the layer {diff_id[:19]} is damaged in the image store\n"
            "Remove the images that have it, and get them again."
        )


def _pieces(chunks: Iterable[bytes]) -> Iterator[memoryview]:
    for chunk in chunks:
        for at in range(0, len(chunk), PIECE):
            yield memoryview(chunk)[at : at + PIECE]
