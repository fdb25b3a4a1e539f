"""Small images whose every field a test may bend, and a pull that keeps what it read."""

import hashlib
import io
import json
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynccontainer.auth.principal import ROOT
from asynccontainer.errors import Error
from asynccontainer.images.sources import Access, open_source
from asynccontainer.images.sources.manifests import host_architecture
from asynccontainer.spec.images import parse_reference

OCI = "application/vnd.oci.image"
HOST = host_architecture()


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def tar_of(files):
    """A value is a file's bytes, or a symlink's target as text."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


class Sample:
    """`top` is what the tag names, and `blobs` holds everything by digest."""

    def __init__(self, count=2, size=50_000, **config):
        self.blobs = {}
        self.layers = [tar_of({f"f{n}": random.Random(n).randbytes(size)}) for n in range(count)]
        self.top = self.image(self.layers, **config)

    def add(self, kind, content, **fields):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.blobs[sha256(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": sha256(data), "size": len(data), **fields}

    def image(self, layers, **config):
        rootfs = {"type": "layers", "diff_ids": [sha256(layer) for layer in layers]}
        config = {"os": "linux", "architecture": HOST, "rootfs": rootfs, **config}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self.add("config.v1+json", config),
            "layers": [self.add("layer.v1.tar", layer) for layer in layers],
        }
        return self.add("manifest.v1+json", manifest)

    def index(self, *entries):
        """Each entry is a descriptor and its "OS/ARCHITECTURE[/VARIANT]"."""
        keys = ("os", "architecture", "variant")
        listed = [
            {**entry, "platform": dict(zip(keys, platform.split("/"), strict=False))}
            for entry, platform in entries
        ]
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": listed}
        return self.add("index.v1+json", index)

    @property
    def manifest(self):
        return json.loads(self.blobs[self.top["digest"]])

    def change(self, **fields):
        self.top = self.add("manifest.v1+json", self.manifest | fields)

    def files(self):
        named = {**self.top, "annotations": {"org.opencontainers.image.ref.name": "v1"}}
        return {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": [named]}).encode(),
            **{f"blobs/{digest.replace(':', '/')}": data for digest, data in self.blobs.items()},
        }

    def layout(self, directory):
        (directory / "blobs/sha256").mkdir(parents=True)
        for name, data in self.files().items():
            (directory / name).write_bytes(data)
        return directory


def source_of(image, **access):
    return open_source(
        parse_reference(image), Access(principal=ROOT, **{"backoff": 0.001, **access})
    )


def pull(image, **access):
    """The resolved image and its layers' bytes, read side by side as the store does."""
    source = source_of(image, **access)
    with ThreadPoolExecutor(8) as threads:
        resolved = source.resolve()
        blobs = threads.map(lambda layer: source.feed(layer, b"".join), resolved.layers)
        return resolved, list(blobs)


def layers_of(image, **access):
    return pull(image, **access)[1]


def failure_of(image, **access):
    with pytest.raises(Error) as failure:
        pull(image, **access)
    assert all(line.isprintable() for line in str(failure.value).split("\n"))
    return str(failure.value)
