"""Checking bytes against the digest and size that were promised for them."""

import hashlib
from collections.abc import Iterable, Iterator

from asynccontainer.errors import Error


class Damaged(Error):
    """The bytes are not the promised ones."""


def digest_of(data: bytes, like: str | None = None) -> str:
    """The digest of `data`, by the algorithm of `like`."""
    algorithm = like.partition(":")[0] if like else "sha256"
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def check_digest(found: str, promised: str, where: str) -> None:
    """Raise `Damaged` if bytes have another digest than was promised."""
    if found != promised:
        raise Damaged(
            f"wrong digest in {where}: expected {promised}, got {found}\n"
            "The image is damaged or was tampered with; push or save it again."
        )


def verified(chunks: Iterable[bytes], digest: str | None, size: int, where: str) -> Iterator[bytes]:
    """The same chunks, and then `Damaged` if their size or digest is wrong."""
    hasher = hashlib.new(digest.partition(":")[0]) if digest else None
    count = 0
    for chunk in chunks:
        count += len(chunk)
        if count > size:
            break
        if hasher:
            hasher.update(chunk)
        yield chunk
    if count != size:
        raise Damaged(
            f"wrong size in {where}: {digest or 'a layer'} should have {size} bytes, "
            f"but has {'more' if count > size else count}\n"
            "The image is damaged; push or save it again."
        )
    if digest and hasher:
        check_digest(f"{hasher.name}:{hasher.hexdigest()}", digest, where)
