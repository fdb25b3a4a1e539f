"""How an overlay's lower directory says that something beneath it is gone."""

import os
import stat

from asynccontainer.linux.credentials import own_ids


def attribute(name: str) -> str:
    """The full name of one of the overlay's extended attributes."""
    # In a user namespace the overlay is mounted with `userxattr`.
    return f"{'trusted' if own_ids().are_the_hosts else 'user'}.overlay.{name}"


def make_whiteout(directory: int, name: bytes) -> None:
    """Hide a name of the layers below."""
    os.mknod(name, stat.S_IFCHR, 0, dir_fd=directory)
    # The kernel lists a whiteout as a name that cannot be opened, unless its directory merges with
    # another or has an origin. An empty origin means an unknown one.
    os.setxattr(directory, attribute("origin"), b"")


def is_whiteout(found: os.stat_result) -> bool:
    """Whether a layer's file is a whiteout."""
    return stat.S_ISCHR(found.st_mode)  # A layer's directory holds no other device.


def make_opaque(directory: int) -> None:
    """Hide all that the layers below have in this directory."""
    os.setxattr(directory, attribute("opaque"), b"y")
