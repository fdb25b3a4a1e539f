"""Which owner, mode, time and extended attributes an entry gets on disk."""

import errno
import os

from asynccontainer.errors import Error
from asynccontainer.images.layers.errors import Malformed, shown
from asynccontainer.images.layers.tar import EntryKind, TarEntry
from asynccontainer.linux.credentials import own_ids

_AMPLE_BLOCKS = 1 << 14
_NO_ID = 0xFFFFFFFF
_LATEST = (1 << 63) - 1
# The rest of "trusted." and "security." speaks to the host: its overlay, SELinux, IMA.
_KEPT = (b"security.capability", b"system.posix_acl_access", b"system.posix_acl_default")
_OVERLAYS_OWN = (b"user.overlay.", b"user.fuseoverlayfs.")


def owner_on_disk(uid: int, gid: int) -> tuple[int, int]:
    """The owner that an unpacked file gets. An id that is not mapped becomes root."""
    ids = own_ids()
    if ids.are_the_hosts:
        return uid, gid
    return uid if ids.has_user(uid) else 0, gid if ids.has_group(gid) else 0


def apply(file: int, entry: TarEntry) -> None:
    """Give an open file the entry's owner, mode, extended attributes and time."""
    # The owner goes first, since changing it clears setuid and capabilities.
    os.fchown(file, *_owner(entry))
    os.fchmod(file, entry.mode)
    for name, value in entry.attributes.items():
        if is_kept(name, entry.kind):
            try:
                os.setxattr(file, name, value)
            except OSError as error:
                if error.errno == errno.ENOSPC and os.fstatvfs(file).f_bavail > _AMPLE_BLOCKS:
                    # ext4 says this of attributes that outgrow one block, which no wait cures.
                    raise Error(
                        f"{shown(entry.name)} has more extended attributes than the store can hold"
                    ) from None
                names_missing_id = error.errno == errno.EINVAL and not own_ids().are_the_hosts
                if error.errno != errno.ENOTSUP and not names_missing_id:
                    raise
    os.utime(file, ns=_times(entry))


def apply_to_symlink(directory: int, name: bytes, entry: TarEntry) -> None:
    """Give a symlink the entry's owner and time."""
    os.chown(name, *_owner(entry), dir_fd=directory, follow_symlinks=False)
    os.utime(name, ns=_times(entry), dir_fd=directory, follow_symlinks=False)


def apply_to_implicit_directory(directory: int) -> None:
    """Give a directory that has no entry of its own Docker's defaults."""
    os.fchown(directory, *owner_on_disk(0, 0))
    os.fchmod(directory, 0o755)


def _owner(entry: TarEntry) -> tuple[int, int]:
    if not (0 <= entry.uid < _NO_ID and 0 <= entry.gid < _NO_ID):
        raise Malformed(f"{shown(entry.name)} has an owner that Linux cannot represent")
    return owner_on_disk(entry.uid, entry.gid)


def _times(entry: TarEntry) -> tuple[int, int]:
    time = max(-_LATEST, min(entry.mtime_ns, _LATEST))
    return time, time


def is_kept(name: bytes, kind: EntryKind) -> bool:
    """Whether an extended attribute belongs to the image, and not to the host or its overlay."""
    if name.startswith(b"user."):
        return kind is not EntryKind.FIFO and not name.startswith(_OVERLAYS_OWN)
    return name in _KEPT
