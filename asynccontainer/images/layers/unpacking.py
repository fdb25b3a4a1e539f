"""One layer in four threads: fetching, decompressing, hashing and writing.

Each does its heavy work outside the interpreter lock, so a single layer uses several cores.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from asynccontainer.errors import Error, HostError, error_for
from asynccontainer.images import disk
from asynccontainer.images.layers.compression import decompressed
from asynccontainer.images.layers.errors import Malformed, too_many_bytes
from asynccontainer.images.layers.streams import Abandoned, Pipe, gathered
from asynccontainer.images.layers.writer import write_layer
from asynccontainer.spec.images import DIGEST


def unpack(
    chunks: Iterator[bytes],
    target: str | None,
    *,
    diff_id: str,
    max_size: int,
    for_member: bool = False,
    recipe: Path | None = None,
) -> int:
    """Unpack a blob into the empty directory `target`, and return the bytes of its files.

    Only the calling thread reads `chunks`, and what that raises passes through. `max_size` limits
    the decompressed stream. After an error nothing writes to `target` any more, and the caller
    removes it. Nothing is synced. Without a `target`, the blob is only checked. A member's layer
    leaves root's reserved blocks alone.
    """
    if not re.fullmatch(DIGEST, diff_id):
        raise Error(f"the image's config has the invalid diff_id {diff_id[:150]!r}")
    chunks = iter(chunks)
    pipeline = _Pipeline(target, recipe, diff_id, max_size, for_member)
    pipeline.run(chunks)
    if isinstance(pipeline.failure, Malformed):
        # If the blob has the wrong digest, its source says so at the end: the truer message.
        _drain(chunks)
    _check(pipeline.failure, f"cannot unpack layer {diff_id[:19]}")
    return pipeline.size


def unpack_new(
    tar: Iterator[bytes], target: str, *, max_size: int, for_member: bool, recipe: Path
) -> tuple[str, int]:
    """Like `unpack`, for a tar that has no `diff_id` yet. Gives that, and its files' bytes."""
    pipeline = _Pipeline(target, recipe, None, max_size, for_member)
    pipeline.run(tar)
    _check(pipeline.failure, "cannot store the new layer")
    return pipeline.digest, pipeline.size


def _check(failure: BaseException | None, subject: str) -> None:
    if failure is None:
        return
    text = f"{subject}: {failure}"
    if isinstance(failure, OSError):
        raise error_for(failure, text) from failure
    if isinstance(failure, Error):
        raise (type(failure) if isinstance(failure, HostError) else Error)(text) from failure
    raise failure


class _Pipeline:
    def __init__(
        self,
        target: str | None,
        recipe: Path | None,
        diff_id: str | None,
        max_size: int,
        for_member: bool,
    ) -> None:
        self._recipe = recipe
        self._for_member = for_member
        self._target = target
        self._diff_id = diff_id
        self._max_size = max_size
        self._blob, self._to_hash, self._to_write = Pipe(), Pipe(), Pipe()
        self.size = 0
        self.digest = ""
        self.failure: BaseException | None = None

    def run(self, chunks: Iterator[bytes]) -> None:
        with ThreadPoolExecutor(3, "unpack") as threads, suppress(Abandoned):
            try:
                for stage in (self._decompress, self._hash, self._write):
                    threads.submit(self._guarded, stage)
                for piece in gathered(chunks):
                    self._blob.put(piece)
                self._blob.end()
            except BaseException:
                self._abandon()
                raise

    def _guarded(self, stage: Callable[[], None]) -> None:
        try:
            stage()
        except Abandoned:
            pass
        except BaseException as error:
            self.failure = self.failure or error
            self._abandon()

    def _abandon(self) -> None:
        for pipe in (self._blob, self._to_hash, self._to_write):
            pipe.abandon()

    def _decompress(self) -> None:
        total = 0
        # A new tar is plain, even if its first file's name looks like a compressor's magic.
        for piece in decompressed(self._blob) if self._diff_id else self._blob:
            total += len(piece)
            if total > self._max_size:
                raise too_many_bytes(self._max_size)
            if self._for_member and self._target:
                disk.check_room(self._target, len(piece))
            self._to_write.put(piece)
            self._to_hash.put(piece)
        self._to_write.end()
        self._to_hash.end()

    def _hash(self) -> None:
        digest = hashlib.new((self._diff_id or "sha256").partition(":")[0])
        for piece in self._to_hash:
            digest.update(piece)
        self.digest = found = f"{digest.name}:{digest.hexdigest()}"
        if self._diff_id not in (None, found):
            raise Malformed(
                f"its content has the digest {found}, "
                f"but the image's config gives the diff_id {self._diff_id}"
            )

    def _write(self) -> None:
        if self._target is not None:
            self.size = write_layer(self._to_write, self._target, self._max_size, self._recipe)
        _drain(self._to_write)  # What follows the archive's end counts towards the diff_id.


def _drain(pieces: Iterable[bytes]) -> None:
    for _ in pieces:
        pass
