"""Images on this host: OCI layouts, in a directory or a tar, and what `docker save` writes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import msgspec

from asynccontainer.errors import Error, SpecError
from asynccontainer.images.sources import manifests
from asynccontainer.images.sources.digests import digest_of, verified
from asynccontainer.images.sources.files import ImageArchive, ImageDirectory
from asynccontainer.images.sources.manifests import Descriptor, Manifest
from asynccontainer.images.sources.model import Access, ImageLayer, ImageSource, ResolvedImage, T
from asynccontainer.spec.images import Reference, parse_reference, to_tag
from asynccontainer.spec.problems import show

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class _Saved(msgspec.Struct, rename="pascal"):
    """An entry of the manifest.json that `docker save` writes, in its old layout and its new."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class LocalSource(ImageSource):
    """An image in a directory or an archive."""

    def __init__(
        self, reference: Reference, access: Access, files: ImageArchive | None = None
    ) -> None:
        self._reference = reference
        self._where = show(reference.path if files else str(reference))
        kind = ImageDirectory if reference.transport == "oci" else ImageArchive
        self._files = files or kind(reference.path, access)

    def resolve(self, known: ResolvedImage | None = None) -> ResolvedImage:
        # Few users know which kind of archive their tool wrote, so either prefix reads both.
        transport = self._reference.transport
        is_layout = self._files.size("index.json") is not None
        is_saved = transport != "oci" and self._files.size("manifest.json") is not None
        if is_saved and (transport == "docker-archive" or not is_layout):
            return self._resolve_saved()
        if is_layout:
            return self._resolve_layout()
        raise self._not_an_image()

    def resolve_all(self) -> list[tuple[ResolvedImage, list[str]]]:
        """Every image for this host, each with the canonical names that it has here."""
        found: list[tuple[ResolvedImage, Sequence[str]]] = []
        if self._files.size("manifest.json") is not None:
            found = [(self._saved_image(each), each.repo_tags or []) for each in self._saved()]
        elif self._files.size("index.json") is not None:
            entries = self._index()
            manifests.choose(entries, self._where)  # At least one must be for this host.
            # Entries of one name are one image's platforms.
            groups: dict[str, list[Descriptor]] = {}
            for entry in entries:
                if (entry.platform or manifests.Platform()).fits:
                    groups.setdefault(next(iter(_names(entry)), entry.digest), []).append(entry)
            for group in groups.values():
                entry = manifests.choose(group, self._where)
                # A layout's name may be a bare tag, which names no repository.
                names = [name for name in _names(entry) if "/" in name or ":" in name]
                found.append((self._layout_image(entry), names[:1]))
        else:
            raise self._not_an_image()
        images: dict[str, tuple[ResolvedImage, list[str]]] = {}
        for image, given in found:
            tags = images.setdefault(image.config_digest, (image, []))[1]
            for name in given:
                with suppress(SpecError):
                    tags += {to_tag(name)}.difference(tags)
        return list(images.values())

    def _not_an_image(self) -> Error:
        is_dockers = self._reference.transport == "docker-archive"
        missing = "manifest.json" if is_dockers else "index.json"
        return Error(
            f"{self._where} is not an image: it has no {missing}\n"
            "Write it with `docker save` (not `export`) or skopeo; "
            'for a directory of plain files, use "rootfs".'
        )

    def feed(self, layer: ImageLayer, consume: Callable[[Iterator[bytes]], T]) -> T:
        name = layer.member or _blob_name(layer.digest or "")
        return consume(self._read(name, layer.digest, layer.size))

    def _size(self, name: str) -> int:
        if (size := self._files.size(name)) is None:
            raise Error(f"{self._where} lacks the file {show(name)}; save it again")
        return size

    def _read(self, name: str, digest: str | None, size: int) -> Iterator[bytes]:
        self._size(name)
        yield from verified(self._files.read(name), digest, size, self._where)

    def _load(self, name: str, limit: int, what: str) -> bytes:
        size = self._size(name)
        manifests.check_size(size, limit, self._where, what)
        return b"".join(self._read(name, _digest_in(name), size))

    def _fetch(self, blob: Descriptor) -> bytes:
        return b"".join(self._read(_blob_name(blob.digest), blob.digest, blob.size))

    def _index(self) -> list[Descriptor]:
        data = self._load("index.json", manifests.MAX_MANIFEST_SIZE, "manifest")
        return manifests.decode(data, Manifest, self._where, "index").manifests or []

    def _resolve_layout(self) -> ResolvedImage:
        entries = self._index()
        names = list(map(_names, entries))
        entries = [entries[at] for at in self._select(names)]
        # Entries for different platforms are one image. Of those for this one, there must be one.
        entry = manifests.choose(entries, self._where)
        rivals = {other.digest for other in entries if other.platform == entry.platform}
        self._check_single(rivals, names)
        return self._layout_image(entry)

    def _layout_image(self, entry: Descriptor) -> ResolvedImage:
        data = manifests.fetch_manifest(entry, self._fetch, self._where)
        return manifests.resolve(
            data, entry.digest, manifests=self._fetch, blobs=self._fetch, where=self._where
        )

    def _saved(self) -> list[_Saved]:
        where = self._where
        data = self._load("manifest.json", manifests.MAX_MANIFEST_SIZE, "manifest")
        images = manifests.decode(data, list[_Saved], where, "manifest")
        if not images:
            raise Error(f"{where} lists no image; save it again")
        return images

    def _resolve_saved(self) -> ResolvedImage:
        images = self._saved()
        names = [image.repo_tags or [] for image in images]
        images = [images[at] for at in self._select(names)]
        self._check_single({image.config for image in images}, names)
        return self._saved_image(images[0])

    def _saved_image(self, saved: _Saved) -> ResolvedImage:
        where, members = self._where, saved.layers or []
        manifests.check_layer_count(len(members), where)
        data = self._load(saved.config, manifests.MAX_CONFIG_SIZE, "config")
        sizes = [self._size(name) for name in members]
        config, diff_ids = manifests.read_config(data, len(members), where)
        layers = tuple(
            ImageLayer(digest=_digest_in(name), size=size, diff_id=diff_id, member=name)
            for name, size, diff_id in zip(members, sizes, diff_ids, strict=True)
        )
        digest = digest_of(data)
        return ResolvedImage(
            digest=digest,
            config_digest=digest,
            config=config,
            layers=layers,
            document=data.decode(),
        )

    def _select(self, names: Sequence[Sequence[str]]) -> Sequence[int]:
        """The places of the images that have the reference's tag, given each one's names."""
        if (tag := self._reference.tag) is None:
            return range(len(names))
        full = _full_name(tag)
        for matches in (
            lambda name: name == tag,
            lambda name: _full_name(name) == full,
            lambda name: name.endswith(f":{tag}"),
        ):
            if found := [at for at, its in enumerate(names) if any(map(matches, its))]:
                return found
        raise Error(f"the tag {show(tag)} is not found in {self._where}; it has {_listed(names)}")

    def _check_single(self, images: set[str], names: Sequence[Sequence[str]]) -> None:
        if len(images) > 1:
            raise Error(
                f'{self._where} holds several images; add ":TAG" to choose: it has {_listed(names)}'
            )


def _names(entry: Descriptor) -> list[str]:
    return [name for key in _NAME_ANNOTATIONS if (name := (entry.annotations or {}).get(key))]


def _listed(names: Sequence[Sequence[str]]) -> str:
    tags = dict.fromkeys(name for its in names for name in its)
    return show(", ".join(tags)) if tags else "no tags"


def _full_name(name: str) -> str:
    if not name.startswith(("oci:", "oci-archive:", "docker-archive:")):
        with suppress(SpecError):
            return str(parse_reference(name))
    return name


def _blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _digest_in(name: str) -> str | None:
    """The digest that a file's name promises. `ID/layer.tar` and `ID.tar` promise none."""
    found = re.fullmatch(r"(?:blobs/sha256/|sha256:)([0-9a-f]{64})|([0-9a-f]{64})\.json", name)
    return f"sha256:{found[1] or found[2]}" if found else None
