"""The process that carries out one pull: it reads the source, and unpacks layers in threads.

Its first failure ends it. The engine then removes whatever it had not reported as unpacked.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from asynccontainer.auth.principal import Member
from asynccontainer.images import disk, layers
from asynccontainer.images.sources import ImageLayer, ImageSource, open_source
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.entry import enter, fatal
from asynccontainer.images.workers.messages import Load, ReadConfig, Resolve, Unpack, report
from asynccontainer.linux.credentials import leave_keys
from asynccontainer.linux.paths import remove_tree

# How many layers are read at once. A download mostly waits, so a few run even on one core.
# Each has threads of its own, and some 15 MB of buffers.
_FEWEST_THREADS, _MOST_THREADS = 3, 12
_PROGRESS_SECONDS = 0.1


def main(engine_pid: str, user_namespace: str | None = None) -> None:
    """Serve one pull. `user_namespace` is the descriptor of a rootless engine's namespace."""
    enter(engine_pid, user_namespace)
    first = messages.decode(sys.stdin.buffer.readline(), Resolve | ReadConfig | Load)
    with fatal(Path(first.layer_store).parent):
        if isinstance(first.access.principal, Member):
            leave_keys()
        if isinstance(first, ReadConfig):
            source = open_source(first.reference, first.access)
            report(messages.FoundConfig(source.read_config(first.digest)))
            return
        unpacker = _Unpacker(first)
        for line in sys.stdin.buffer:
            unpacker.start(messages.decode(line, Unpack))
    os._exit(0)


def _with_progress(layer: ImageLayer, chunks: Iterator[bytes]) -> Iterator[bytes]:
    done, told = 0, 0.0
    report(messages.Read(layer.diff_id, done))
    for chunk in chunks:
        done += len(chunk)
        if done == layer.size or time.monotonic() - told > _PROGRESS_SECONDS:
            told = time.monotonic()
            report(messages.Read(layer.diff_id, done))
        yield chunk


class _Unpacker:
    def __init__(self, request: Resolve | Load) -> None:
        self._layer_store = Path(request.layer_store)
        self._for_member = isinstance(request.access.principal, Member)
        self._file_system = os.open(self._layer_store, os.O_RDONLY | os.O_DIRECTORY)
        cores = len(os.sched_getaffinity(0))
        self._threads = ThreadPoolExecutor(min(max(cores, _FEWEST_THREADS), _MOST_THREADS))
        self._unsynced: SimpleQueue[messages.Unpacked] = SimpleQueue()
        threading.Thread(target=self._sync, daemon=True).start()
        if isinstance(request, Load):
            from asynccontainer.images.workers.load import (
                receive_archive,  # A pull needs none of it.
            )

            archive = receive_archive(request)
            self._source: ImageSource = archive
            report(messages.FoundImages(archive.resolve_all()))
        else:
            self._source = open_source(request.reference, request.access)
            report(messages.FoundImage(self._source.resolve(request.known)))

    def start(self, request: Unpack) -> None:
        self._threads.submit(self._unpack, request)

    def _unpack(self, request: Unpack) -> None:
        layer = request.layer

        def read_into(root: Path | None, blob: Iterator[bytes]) -> int:
            if root:
                remove_tree(root)  # What a mirror's damaged copy left.
                root.mkdir(0o755)
            return layers.unpack(
                _with_progress(layer, blob),
                str(root) if root else None,
                diff_id=layer.diff_id,
                max_size=request.max_size,
                for_member=self._for_member,
                recipe=root.with_name(disk.RECIPE) if root else None,
            )

        with fatal(self._layer_store.parent):
            if request.directory is None:
                size = self._source.feed(layer, partial(read_into, None))
                report(messages.Unpacked(layer.diff_id, size))
                return
            directory = self._layer_store / request.directory
            directory.mkdir(0o700)
            size = self._source.feed(layer, partial(read_into, directory / disk.ROOT))
            (directory / disk.DRAFT_MARKER).write_text(f"{size}\n")
            self._unsynced.put(messages.Unpacked(layer.diff_id, size))

    def _sync(self) -> None:
        """One sync serves every layer that was finished before it, while others are unpacked."""
        with fatal(self._layer_store.parent):
            while True:
                finished = [self._unsynced.get()]
                finished += [self._unsynced.get() for _ in range(self._unsynced.qsize())]
                disk.sync_file_system(self._file_system)
                for each in finished:
                    report(each)
