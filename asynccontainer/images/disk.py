"""Writes that survive a power cut, and what to say when they fail."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asynccontainer.errors import Error, write_failure
from asynccontainer.linux.descriptors import held

DRAFT = ".draft"
# A layer's directory holds its files, and a commit marker that states their size.
ROOT = "root"
COMMIT_MARKER = "seal"
DRAFT_MARKER = COMMIT_MARKER + DRAFT
# What makes the files into their tar again. Layers of release 0.1 have none.
RECIPE = "recipe"


@contextmanager
def explained(store: Path) -> Iterator[None]:
    """Turn an OSError of the block into an `Error` about the image store."""
    try:
        yield
    except OSError as error:
        raise write_failure(f"write to the image store in {store}", error) from None


def check_room(place: str | int, size: int) -> None:
    """Raise as a full disk would for an ordinary user, who cannot use root's reserved blocks."""
    usage = os.statvfs(place)
    if usage.f_blocks and usage.f_bavail * usage.f_frsize < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def check_could_fit(
    place: Path | int, size: int, subject: str, *, is_sandbox: bool = False
) -> None:
    """Refuse what the file system could not hold even if it were empty."""
    usage = os.statvfs(place)
    if 0 < (whole := usage.f_blocks * usage.f_frsize) < size:
        holder = "sandbox" if is_sandbox else "state directory"
        options = "resources.disk or --state-dir" if is_sandbox else "--state-dir"
        raise Error(
            f"{subject} has {size / 2**20:.0f} MiB, and the {holder}'s whole file system "
            f"has {whole / 2**20:.0f} MiB\nChoose a larger one with {options}."
        )


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file atomically and durably."""
    draft = path.with_suffix(DRAFT)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make a directory's entries durable."""
    with held(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as directory:
        os.fsync(directory)


def sync_file_system(descriptor: int) -> None:
    """Flush a file system, and raise any write error since the descriptor was opened."""
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
