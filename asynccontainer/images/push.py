"""Pushing a stored image to a registry. It runs in the caller's process, and blocks.

A layer is compressed twice, to learn its digest and to send it, and is never held or spooled.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

from isal import isal_zlib
from urllib3.util import Url

from asynccontainer.errors import Error
from asynccontainer.images.export import ExportedImage, ExportedLayer, ImageExport
from asynccontainer.images.sources import Access, manifests
from asynccontainer.images.sources.digests import check_digest, digest_of
from asynccontainer.images.sources.endpoint import Missing, RegistryEndpoint
from asynccontainer.images.sources.model import T
from asynccontainer.images.sources.retries import Retries, Transient
from asynccontainer.images.sources.transport import Body
from asynccontainer.spec.images import Reference, parse_reference
from asynccontainer.spec.problems import show
from asynccontainer.status import Image

# Docker's format, since podman ignores the health check of an image in OCI's.
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG = "application/vnd.docker.container.image.v1+json"
_LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
_GZIP_LAYERS = (_LAYER, "application/vnd.oci.image.layer.v1.tar+gzip")
_BLOCK = 1 << 20
_GZIP_WINDOW = 31
# How many images that came from the same registry are searched for layers. Each costs requests.
_MOST_RELATIVES = 8

# Gets each layer's `digest`, `size`, `done` and `state`. It may raise to end the push.
Tell = Callable[[list[dict[str, Any]]], None]


class _Blob(NamedTuple):
    digest: str
    size: int


def to_push(image: object) -> Reference:
    """The reference that an image is pushed to, which is also its name in the store."""
    if not isinstance(image, str):
        raise Error(f"an image's name is text, not {image!r:.80}")
    reference = parse_reference(image)
    if reference.is_local or reference.digest:
        raise _unnamed(image)
    return reference


def _unnamed(image: str) -> Error:
    return Error(
        f"{show(image)} does not say where to push\n"
        "Name the image first: `asynccontainer tag IMAGE REGISTRY/NAME:TAG`."
    )


def push(
    export: ImageExport, reference: Reference, stored: Iterable[Image], access: Access, tell: Tell
) -> str:
    """Push the export's image, and give its manifest's digest. `stored` are the caller's images."""
    (image,) = export.images
    if image.name is None:
        raise _unnamed(image.id)
    endpoint = RegistryEndpoint(reference.registry, reference.repository, access, pushes=True)
    with closing(endpoint):
        return _Push(export, image, reference, endpoint, access, tell).run(stored)


def _manifest(config: bytes, layers: Iterable[tuple[str, int]]) -> bytes:
    """The manifest of an image with these layers, each as its digest and size."""
    document = {
        "schemaVersion": 2,
        "mediaType": _MANIFEST,
        "config": {"mediaType": _CONFIG, "size": len(config), "digest": digest_of(config)},
        "layers": [
            {"mediaType": _LAYER, "size": size, "digest": digest} for digest, size in layers
        ],
    }
    return json.dumps(document, separators=(",", ":")).encode()


class _Push:
    def __init__(
        self,
        export: ImageExport,
        image: ExportedImage,
        reference: Reference,
        endpoint: RegistryEndpoint,
        access: Access,
        tell: Tell,
    ) -> None:
        self._export, self._image, self._reference = export, image, reference
        self._endpoint, self._access, self._tell = endpoint, access, tell
        self._progress = {
            layer: {"digest": layer.diff_id, "size": layer.size, "done": 0, "state": "waiting"}
            for layer in image.layers
        }

    def run(self, stored: Iterable[Image]) -> str:
        config = self._image.config
        config_blob = _Blob(digest_of(config), len(config))
        # The config goes first, so that a refusal comes before any layer has been compressed.
        self._retried(partial(self._send, config_blob, config))
        known = self._known_blobs(stored)
        blobs = {layer: self._layer(layer, known.get(layer.diff_id)) for layer in self._progress}
        manifest = _manifest(config, (blobs[layer] for layer in self._image.layers))
        path, headers = f"manifests/{self._reference.tag}", {"Content-Type": _MANIFEST}
        self._retried(partial(self._endpoint.upload, "PUT", path, headers, manifest))
        return digest_of(manifest)

    def _retried(self, attempt: Callable[[], T]) -> T:
        def unless_cancelled() -> T:
            self._report()
            return attempt()

        try:
            return Retries(self._access.backoff).run(unless_cancelled)
        except Missing:
            name, repository = self._endpoint.name, show(self._reference.repository)
            raise Error(f"{name} has no repository {repository}; create it there first") from None

    def _layer(self, layer: ExportedLayer, known: tuple[str, _Blob] | None) -> _Blob:
        was_sent = False
        if known and self._mount(*known):
            blob = known[1]
        else:
            hasher, size = hashlib.sha256(), 0
            for piece in self._compressed(layer, "packing"):
                hasher.update(piece)
                size += len(piece)
            blob = _Blob(f"sha256:{hasher.hexdigest()}", size)
            body = partial(self._compressed, layer, "pushing")
            was_sent = self._retried(partial(self._send, blob, body))
        self._progress[layer] |= {"done": layer.size, "state": "done" if was_sent else "stored"}
        self._report()
        return blob

    def _compressed(self, layer: ExportedLayer, state: str) -> Iterator[bytes]:
        """The same bytes every time: the compressor's output depends on how it is fed."""
        compressor, block, done = isal_zlib.compressobj(wbits=_GZIP_WINDOW), bytearray(), 0
        self._progress[layer] |= {"done": 0, "state": state}
        for piece in self._export.tar(layer):
            block += piece
            while len(block) >= _BLOCK:
                yield compressor.compress(block[:_BLOCK])
                del block[:_BLOCK]
                self._progress[layer]["done"] = done = done + _BLOCK
                self._report()
        yield compressor.compress(block) + compressor.flush()

    def _report(self) -> None:
        self._tell([dict(each) for each in self._progress.values()])

    def _has(self, blob: _Blob) -> bool:
        try:
            self._endpoint.get(f"blobs/{blob.digest}", {}, "HEAD").close()
        except Missing:
            return False
        return True

    def _send(self, blob: _Blob, body: Body) -> bool:
        """One attempt to upload a blob. False if the registry has it already."""
        if self._has(blob):
            return False
        endpoint = self._endpoint
        place = endpoint.location(endpoint.upload("POST", "blobs/uploads/", {}))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        try:
            place = endpoint.location(endpoint.upload("PATCH", place, headers, body))
            endpoint.upload("PUT", _with_query(place, digest=blob.digest), {})
        except Missing:
            raise Transient(f"{endpoint.name} has lost the upload of {blob.digest}") from None
        return True

    def _mount(self, repository: str, blob: _Blob) -> bool:
        """Whether the repository has the blob now, which is in another of the same registry."""
        with suppress(Error):
            if self._has(blob):
                return True
            query = urlencode({"mount": blob.digest, "from": repository})
            answer = self._endpoint.upload("POST", f"blobs/uploads/?{query}", {})
            if answer.status == 201:
                return True
            self._endpoint.upload("DELETE", self._endpoint.location(answer), {})
        return False

    def _known_blobs(self, stored: Iterable[Image]) -> dict[str, tuple[str, _Blob]]:
        """By `diff_id`, the repository and the blob of layers that were pulled from this registry.

        Whoever pushed those compressed them in another way, so our digests would not find them.
        """
        target, found = self._reference, dict[str, tuple[str, _Blob]]()
        relatives = [
            (reference.repository, image.digest)
            for image in stored
            if image.digest
            for reference in map(parse_reference, image.names)
            if reference.registry == target.registry
        ]
        relatives.sort(key=lambda each: each[0] != target.repository)
        for repository, digest in [*dict.fromkeys(relatives)][:_MOST_RELATIVES]:
            if all(layer.diff_id in found for layer in self._progress):
                break
            source = RegistryEndpoint(target.registry, repository, self._access)
            with suppress(Error), closing(source):
                for diff_id, blob in _blobs_of(source, digest):
                    found.setdefault(diff_id, (repository, blob))
        return found


def _blobs_of(source: RegistryEndpoint, digest: str) -> Iterator[tuple[str, _Blob]]:
    def read(kind: str, digest: str) -> bytes:
        accept = {"Accept": ", ".join(manifests.MANIFEST_TYPES)}
        with source.get(f"{kind}/{digest}", accept) as response:
            data = response.body(manifests.MAX_CONFIG_SIZE)
        check_digest(digest_of(data, digest), digest, source.name)
        return data

    manifest = manifests.decode(read("manifests", digest), manifests.Manifest, "", "manifest")
    if manifest.config and (layers := manifest.layers):
        _, diff_ids = manifests.read_config(read("blobs", manifest.config.digest), len(layers), "")
        for diff_id, layer in zip(diff_ids, layers, strict=True):
            if layer.media_type in _GZIP_LAYERS:
                yield diff_id, _Blob(layer.digest, layer.size)


def _with_query(url: Url, **fields: str) -> Url:
    return url._replace(query="&".join(filter(None, (url.query, urlencode(fields)))))
