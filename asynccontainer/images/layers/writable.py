"""A container's writable layer as an image's: with the container's ids, and only its changes."""

import errno
import hashlib
import os
import posixpath
import stat
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from asynccontainer.auth.userns.ranges import Ranges
from asynccontainer.images import disk
from asynccontainer.images.injected import ANY_CONTENT, MOUNT_POINT
from asynccontainer.images.layers import recipe
from asynccontainer.images.layers.packing import Header, Packer
from asynccontainer.images.layers.tar import TarReader
from asynccontainer.images.layers.writer import split_path
from asynccontainer.images.owners import Owners
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_in_root
from asynccontainer.runtime.init.accounts import find_account
from asynccontainer.runtime.steps import Failure

_MAX_STEPS = 256
_LARGEST_INJECTED = 16 << 20
_CAPABILITY = b"security.capability"
_ACLS = (b"system.posix_acl_access", b"system.posix_acl_default")
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_USER, _ACL_GROUP = 2, 8

# Takes what we put there out of a file. It also gets the image's own, to give if the rest is equal.
Cleaner = Callable[[bytes, bytes], bytes]


class _Stack:
    """Open layers, topmost first. It overlooks opaque directories, and so may find too much."""

    def __init__(self, layers: Sequence[int]) -> None:
        self._layers = layers

    def find(self, path: bytes) -> tuple[int, os.stat_result] | None:
        """The layer that has a path, and the `lstat`. No link is followed."""
        for layer in self._layers:
            try:
                with held(_open_entry(layer, path)) as entry:
                    found = os.fstat(entry)
            except OSError as error:
                if error.errno == errno.ENOENT:
                    continue
                if error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                    return None
                raise
            return None if stat.S_ISCHR(found.st_mode) and not found.st_rdev else (layer, found)
        return None

    def read(self, path: bytes, limit: int) -> bytes:
        """The start of the regular file that a path leads to, or nothing if there is none."""
        path = self.resolve(path)
        if (found := self.find(path)) and stat.S_ISREG(found[1].st_mode):
            with held(open_in_root(found[0], os.fsdecode(path), os.O_RDONLY)) as file:
                return os.pread(file, min(limit, found[1].st_size), 0)
        return b""

    def resolve(self, path: bytes) -> bytes:
        """A path without links in it, and without its first slash."""
        trail: list[bytes] = []
        names = path.split(b"/")[::-1]
        for _ in range(_MAX_STEPS):
            if not names:
                break
            if (name := names.pop()) == b"..":
                del trail[-1:]
            elif name not in (b"", b"."):
                here = b"/".join([*trail, name])
                if (found := self.find(here)) and stat.S_ISLNK(found[1].st_mode):
                    with held(_open_entry(found[0], here)) as link:
                        target = os.readlink(b"", dir_fd=link)
                    names += target.split(b"/")[::-1]
                    trail = [] if target.startswith(b"/") else trail
                else:
                    trail.append(name)
        return b"/".join(trail)

    def resolve_parent(self, path: str) -> bytes:
        """Like `resolve`, but a link in the last place is the file that is meant."""
        parent, name = posixpath.split(os.fsencode(path))
        return posixpath.join(self.resolve(parent), name)


def _open_entry(layer: int, path: bytes) -> int:
    return open_in_root(layer, os.fsdecode(path), os.O_PATH | os.O_NOFOLLOW, links=False)


class WritableLayer(Packer):
    """The tar of an `upper` directory above the stored layers in `directories`, lowest first.

    `injected` has each path that the engine made, with the digest of what it wrote there.
    """

    def __init__(
        self,
        upper: int,
        directories: Sequence[Path],
        owners: Owners,
        injected: Mapping[str, str],
        cleaners: Mapping[str, Cleaner],
    ) -> None:
        lower = [os.open(each / disk.ROOT, os.O_PATH) for each in reversed(directories)]
        super().__init__(f"/proc/self/fd/{upper}", lower)
        self._lower, root = _Stack(lower), _Stack([upper, *lower])
        self._owners = owners
        self._injected = {
            root.resolve_parent(path) if digest else root.resolve(os.fsencode(path)): digest
            for path, digest in injected.items()
        }
        self._cleaners = {root.resolve_parent(path): each for path, each in cleaners.items()}
        self._scaffolding = {
            b"/".join(path.split(b"/")[:depth])
            for path in self._injected
            for depth in range(1, path.count(b"/") + 2)
        }
        self._single = None if owners.single_user is None else _ids_of(owners.single_user, root)
        self._lost_owners = {} if own_ids().has_user(1) else _owners_in_recipes(directories)

    def revise(self, header: Header) -> None:
        owners = self._owners
        header.uid, header.gid = _inside(header.uid, owners.uids), _inside(header.gid, owners.gids)
        if self._single:
            new = (0, 0) if header.path in self._scaffolding else self._single
            header.uid, header.gid = self._owner_below(header.path) or new
        for name, value in header.attributes.items():
            if name == _CAPABILITY and len(value) > 20:
                # Revision 3 names the host's id of the container's root. Revision 2 names none.
                header.attributes[name] = value[:3] + b"\x02" + value[4:20]
            elif name in _ACLS:
                header.attributes[name] = value[:4] + b"".join(self._acl_entries(value[4:]))

    def content(self, header: Header, file: int) -> Iterator[bytes] | None:
        digest = self._injected.get(header.path)
        if digest == MOUNT_POINT and not (header.size or self.hides_anything(header.path)):
            return None
        if digest == ANY_CONTENT:
            return None
        clean = self._cleaners.get(header.path)
        if not (digest or clean) or header.size > _LARGEST_INJECTED:
            return super().content(header, file)
        data = os.pread(file, header.size, 0)
        if clean:  # Its digest says nothing, since each start merges ours with the container's.
            original = self._lower.read(header.path, _LARGEST_INJECTED)
            if (data := clean(data, original)) == original:
                return None
        elif hashlib.sha256(data).hexdigest() == digest:
            return None
        header.size = len(data)
        return iter([data])

    def is_scaffolding(self, header: Header) -> bool:
        if header.path not in self._scaffolding or header.attributes:
            return False
        below = self._lower.find(header.path)
        mode = below[1].st_mode if below else stat.S_IFDIR | 0o755
        owner = self._owner_below(header.path) or (0, 0)
        return (stat.S_IFDIR | header.mode, header.uid, header.gid) == (mode, *owner)

    def is_injected_link(self, header: Header) -> bool:
        is_ours = self._injected.get(header.path) == hashlib.sha256(header.link).hexdigest()
        return is_ours and not self.hides_anything(header.path)

    def hides_anything(self, path: bytes) -> bool:
        return self._lower.find(path) is not None

    def _owner_below(self, path: bytes) -> tuple[int, int] | None:
        if below := self._lower.find(path):
            return self._lost_owners.get(path, (below[1].st_uid, below[1].st_gid))
        return None

    def _acl_entries(self, entries: bytes) -> Iterator[bytes]:
        maps = {_ACL_USER: self._owners.uids, _ACL_GROUP: self._owners.gids}
        for tag, permissions, id in _ACL_ENTRY.iter_unpack(entries):
            yield _ACL_ENTRY.pack(tag, permissions, _inside(id, maps.get(tag)))


def _inside(id: int, ranges: Ranges | None) -> int:
    if ranges is None:
        return id
    return next((first + id - at for first, at, count in ranges if 0 <= id - at < count), 0)


def _ids_of(user: str, root: _Stack) -> tuple[int, int]:
    """A user's ids. The files that list users and groups may lie in different layers."""
    name, _, group = user.partition(":")
    uid = gid = 0
    with suppress(Failure):  # The container has taken its own user out of those files.
        uid, gid, *_ = find_account(_layer_with(b"etc/passwd", root), name)
        if group:
            gid = find_account(_layer_with(b"etc/group", root), f"0:{group}").gid
    return uid, gid


def _layer_with(path: bytes, root: _Stack) -> int:
    found = root.find(path) or root.find(b"")
    assert found
    return found[0]


def _owners_in_recipes(directories: Sequence[Path]) -> dict[bytes, tuple[int, int]]:
    """The owners other than root, which an engine with a single id could not give to its files."""
    owners = {}
    for directory in directories:
        if recipe.tar_size(directory / disk.RECIPE):
            for entry in TarReader(recipe.replay_headers(directory / disk.RECIPE)):
                path = b"/".join(split_path(entry.name))[1:]
                owners[path] = entry.uid, entry.gid
                if not (entry.uid or entry.gid):
                    del owners[path]
    return owners
