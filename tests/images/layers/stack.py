"""Unpacks layers, and shows them as the kernel's overlay does."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from asynccontainer.images.layers import unpack
from asynccontainer.linux.mounts import new_mount
from tests.images.layers.trees import snapshot


def in_chunks(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


class Stack:
    def __init__(self, path):
        path.mkdir(0o700)
        self.path = path

    def new_directory(self):
        return Path(tempfile.mkdtemp(dir=self.path))

    def unpack(self, layer, max_size=1 << 30, chunks=None):
        target = self.new_directory()
        chunks = chunks or in_chunks(layer.blob, 65521)
        self.size = unpack(chunks, str(target), diff_id=layer.diff_id, max_size=max_size)
        return target

    @contextmanager
    def mounted(self, *layers):
        """The merged root. The mount is attached nowhere, and goes with its descriptor."""
        with ExitStack() as opened:

            def path_of(descriptor):
                opened.callback(os.close, descriptor)
                return f"/proc/self/fd/{descriptor}"

            directories = [*map(self.unpack, reversed(layers)), self.new_directory()]
            lower = ":".join(path_of(os.open(directory, os.O_PATH)) for directory in directories)
            yield Path(path_of(new_mount("overlay", {"lowerdir": lower})))

    def merged(self, *layers):
        with self.mounted(*layers) as root:
            return snapshot(root)
