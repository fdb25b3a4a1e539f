"""The stored images and their names: a file for each, so that a full disk allows removal."""

import hashlib
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from asynccontainer.images import disk, documents
from asynccontainer.images.sources import Config, ResolvedImage
from asynccontainer.spec.images import Reference

T = TypeVar("T")


class StoredImage(msgspec.Struct, frozen=True, kw_only=True):
    """An image as the catalog records it."""

    # The digest of its config.
    id: str
    # The digest of the manifest that it was last pulled by.
    digest: str
    config: Config
    # The layers' `diff_id`s, lowest first.
    layers: tuple[str, ...]
    pulled: float
    # The name of the member who pulled it.
    owner: str | None = None
    # Release 0.1.0 ignored a config's keys in another letter case, such as "user".
    has_all_keys: bool = False


class ImageName(msgspec.Struct, frozen=True, kw_only=True):
    """A reference, and the stored image that it stands for."""

    reference: str
    image: str
    # The digests of its manifest and its index, each as NAME@DIGEST.
    aliases: tuple[str, ...] = ()
    # The state of a local image's files when they were read.
    fingerprint: str | None = None
    # What a registry gave for it, which holds for as long as the manifest's digest does.
    resolved: ResolvedImage | None = None


class Catalog:
    """One namespace's `images` by id, and `names` by canonical reference."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.images: dict[str, StoredImage] = {}
        self.names: dict[str, ImageName] = {}

    def load(self, layers: Container[str]) -> None:
        """Read the files. What is damaged or incomplete is left out, and so is pulled again."""
        for image in self._read("image", StoredImage):
            if all(each in layers for each in image.layers):
                self.images[image.id] = image
        for name in self._read("name", ImageName):
            if name.image in self.images:
                self.names[name.reference] = name

    def look_up(self, reference: Reference) -> ImageName | None:
        """The name that matches a reference, by its text or by a digest."""
        text = str(reference)
        if text in self.names or not reference.digest:
            return self.names.get(text)
        return next((name for name in self.names.values() if text in name.aliases), None)

    def image_for(self, reference: Reference) -> StoredImage | None:
        """The image that a reference stands for: by a name, or else by its id."""
        if name := self.look_up(reference):
            return self.images[name.image]
        found = self.with_id(reference.as_id or "")
        return found[0] if len(found) == 1 else None

    def names_of(self, id: str) -> list[str]:
        """An image's references, sorted."""
        return sorted(text for text, name in self.names.items() if name.image == id)

    def with_id(self, prefix: str) -> list[StoredImage]:
        """The images whose id begins with the prefix."""
        digits = prefix.rpartition(":")[2] if prefix.startswith(("sha256:", "sha512:")) else prefix
        images = self.images.items()
        return [image for id, image in images if digits and id.partition(":")[2].startswith(digits)]

    def write(self, image: StoredImage, name: ImageName | None, document: str = "") -> None:
        """Store an image, its name and its config durably. It blocks, and `add` comes next."""
        self._path.mkdir(0o700, exist_ok=True)
        disk.sync_directory(self._path.parent)
        file = self._file("image", image.id)
        try:
            if document:
                disk.write_whole(self._file("config", image.id), document.encode())
            disk.write_whole(file, msgspec.json.encode(image))
            if name:
                disk.write_whole(self._file("name", name.reference), msgspec.json.encode(name))
        except OSError:
            if image.id not in self.images:
                file.unlink(missing_ok=True)
                self._file("config", image.id).unlink(missing_ok=True)
            raise

    def document(self, image: StoredImage) -> str:
        """An image's whole config. It blocks."""
        try:
            return self._file("config", image.id).read_bytes().decode()
        except FileNotFoundError:
            return documents.reconstruct(image.config, image.layers)

    def rewrite(self, image: StoredImage) -> None:
        """Store a changed image, which keeps its names. It blocks."""
        disk.write_whole(self._file("image", image.id), msgspec.json.encode(image))

    def add(self, image: StoredImage, name: ImageName | None) -> None:
        """Make visible what `write` has stored."""
        self.images[image.id] = image
        if name:
            self.names[name.reference] = name

    def remove_name(self, reference: str) -> None:
        """Remove a name, and keep its image."""
        self._file("name", reference).unlink(missing_ok=True)
        del self.names[reference]

    def remove_image(self, id: str) -> None:
        """Remove an image and all of its names."""
        for reference in self.names_of(id):
            self.remove_name(reference)
        for kind in ("image", "config"):
            self._file(kind, id).unlink(missing_ok=True)
        del self.images[id]

    def sync(self) -> None:
        """Make the removals durable. It blocks."""
        with suppress(FileNotFoundError):
            disk.sync_directory(self._path)

    def remove_stale_files(self) -> None:
        """Remove drafts, and the files that `load` left out."""
        known = {self._file(kind, id) for id in self.images for kind in ("image", "config")}
        known |= {self._file("name", reference) for reference in self.names}
        for file in self._path.glob("*"):
            if file not in known:
                with suppress(OSError):
                    file.unlink()

    def _file(self, kind: str, key: str) -> Path:
        return self._path / f"{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()}.json"

    def _read(self, kind: str, form: type[T]) -> Iterator[T]:
        for file in self._path.glob(f"{kind}-*.json"):
            with suppress(msgspec.MsgspecError, UnicodeError):
                yield msgspec.json.decode(file.read_bytes(), type=form)
