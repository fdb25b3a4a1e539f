"""Turning an overlay's directory into a layer's tar stream.

The directory is untrusted and may be changing, so it is walked by descriptor and follows no link.
"""

import errno
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from asynccontainer.errors import Error
from asynccontainer.images.disk import closing
from asynccontainer.images.layers import metadata, overlay
from asynccontainer.images.layers.directories import open_child
from asynccontainer.images.layers.errors import shown
from asynccontainer.images.layers.recipe import zeros
from asynccontainer.images.layers.streams import PIECE
from asynccontainer.images.layers.tar import EntryKind
from asynccontainer.images.layers.writer import OPAQUE, WHITEOUT

_BLOCK = 512
# Name, mode, uid, gid, size, mtime, checksum, type, link, magic, and the device's numbers.
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s167x")
_FLAGS = {
    stat.S_IFREG: b"0",
    stat.S_IFLNK: b"2",
    stat.S_IFCHR: b"3",
    stat.S_IFBLK: b"4",
    stat.S_IFDIR: b"5",
    stat.S_IFIFO: b"6",
}
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
END_OF_ARCHIVE = bytes(2 * _BLOCK)


@dataclass(slots=True)
class Header:
    """A tar entry's header, to be written."""

    path: bytes
    flag: bytes = b"0"
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    link: bytes = b""
    device: int = 0
    attributes: dict[bytes, bytes] = field(default_factory=dict)

    def encode(self) -> bytes:
        """Its blocks: ustar, after pax records for whatever does not fit."""
        name = self.path + b"/" * (self.flag == b"5")
        records = {b"SCHILY.xattr." + key: value for key, value in self.attributes.items()}
        if len(name) > 100:
            records[b"path"] = name
        if len(self.link) > 100:
            records[b"linkpath"] = self.link

        def number(key: bytes, value: int, digits: int) -> bytes:
            if not 0 <= value < 1 << 3 * digits:
                records[key], value = b"%d" % value, 0
            return b"%0*o" % (digits, value)

        block = _HEADER.pack(
            *(name, b"%07o" % self.mode, number(b"uid", self.uid, 7), number(b"gid", self.gid, 7)),
            *(number(b"size", self.size, 11), number(b"mtime", self.mtime, 11), b" " * 8),
            *(self.flag, self.link, b"ustar\x0000"),
            *(b"%07o" % os.major(self.device), b"%07o" % os.minor(self.device)),
        )
        # The low half of an Adler-32 is a sum of bytes, exact for up to 256 of them.
        total = (zlib.adler32(block[:256], 0) & 0xFFFF) + (zlib.adler32(block[256:], 0) & 0xFFFF)
        block = b"%s%06o\0 %s" % (block[:148], total, block[156:])
        if not records:
            return block
        body = b"".join(_record(*each) for each in sorted(records.items()))
        pax = Header(b"PaxHeader", b"x", size=len(body))
        return pax.encode() + body + padding(len(body)) + block


def padding(size: int) -> bytes:
    """The zeros that follow an entry's data."""
    return bytes(-size % _BLOCK)


def _record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    length = len(rest) + len(str(len(rest)))
    return b"%d%s" % (len(rest) + len(str(length)), rest)


@dataclass
class _Level:
    descriptor: int
    prefix: bytes
    # The names still to pack, last first.
    names: list[bytes]
    # The directory's own header, while it waits for an entry that needs it.
    held: bytes = b""


class Packer:
    """The tar stream of a directory, which is the same each time. Subclasses edit its entries."""

    def __init__(self, root: Path | str) -> None:
        self._root = root
        self._levels: list[_Level] = []
        self._links: dict[int, bytes] = {}

    def __iter__(self) -> Iterator[bytes]:
        levels = self._levels
        try:
            self._descend(os.open(self._root, os.O_RDONLY | os.O_DIRECTORY), b"")
            while levels:
                if levels[-1].names:
                    yield from self._pack(levels[-1], levels[-1].names.pop())
                else:
                    os.close(levels.pop().descriptor)
        finally:
            while levels:
                os.close(levels.pop().descriptor)
        yield END_OF_ARCHIVE

    def revise(self, header: Header) -> None:
        """Change a header's owner or attributes."""

    def content(self, header: Header, file: int) -> Iterator[bytes] | None:
        """A regular file's bytes, or None to leave it out. It may change the header's size."""
        return _read(file, header.size)

    def is_scaffolding(self, header: Header) -> bool:
        """Whether a directory is left out, unless something in it is packed."""
        return False

    def hides_anything(self, path: bytes) -> bool:
        """Whether the layers below have this path."""
        return True

    def _descend(self, descriptor: int, prefix: bytes) -> None:
        self._levels.append(level := _Level(descriptor, prefix, []))
        level.names = sorted(map(os.fsencode, os.listdir(descriptor)), reverse=True)

    def _pack(self, level: _Level, name: bytes) -> Iterator[bytes]:
        path = level.prefix + name
        if name.startswith(WHITEOUT):
            raise Error(
                f"an image cannot hold {shown(b'/' + path)}, since .wh. marks a deleted file there"
                "\nRename or remove it."
            )
        with suppress(FileNotFoundError):  # A container that still runs has removed it.
            found = os.lstat(name, dir_fd=level.descriptor)
            kind = stat.S_IFMT(found.st_mode)
            if kind == stat.S_IFREG:
                with closing(os.open(name, _READ, dir_fd=level.descriptor)) as file:
                    yield from self._pack_file(path, file)
            elif kind == stat.S_IFDIR:
                self._descend(open_child(level.descriptor, name), path + b"/")
                yield from self._pack_directory(path, self._levels[-1])
            elif kind == stat.S_IFSOCK or (kind == stat.S_IFCHR and not found.st_rdev):
                if self.hides_anything(path):  # A tar cannot hold the socket itself.
                    yield self._with_parents(Header(level.prefix + WHITEOUT + name, mode=0))
            else:
                header = self._header(path, found, None)
                if kind == stat.S_IFLNK:
                    header.link = os.readlink(name, dir_fd=level.descriptor)
                self._link(header, found)
                yield self._with_parents(header)

    def _pack_file(self, path: bytes, file: int) -> Iterator[bytes]:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode):
            raise FileNotFoundError
        header = self._header(path, found, file)
        header.size = found.st_size
        if (content := self.content(header, file)) is not None:
            is_link = self._link(header, found)
            yield self._with_parents(header)
            if not is_link:
                yield from content
                yield padding(header.size)

    def _pack_directory(self, path: bytes, level: _Level) -> Iterator[bytes]:
        header = self._header(path, os.fstat(level.descriptor), level.descriptor)
        is_opaque = _attribute(level.descriptor, overlay.attribute("opaque")) == b"y"
        if is_opaque and self.hides_anything(path):
            yield self._with_parents(header) + Header(level.prefix + OPAQUE, mode=0).encode()
        elif self.is_scaffolding(header):
            level.held = header.encode()
        else:
            yield self._with_parents(header)

    def _link(self, header: Header, found: os.stat_result) -> bool:
        """Make the header a hard link, if its file has been packed under another name."""
        if found.st_nlink > 1:
            first = self._links.setdefault(found.st_ino, header.path)
            if first != header.path:
                header.flag, header.link, header.size, header.device = b"1", first, 0, 0
        return header.flag == b"1"

    def _with_parents(self, header: Header) -> bytes:
        parents = b""
        for level in self._levels:
            parents, level.held = parents + level.held, b""
        return parents + header.encode()

    def _header(self, path: bytes, found: os.stat_result, file: int | None) -> Header:
        header = Header(
            path,
            _FLAGS[stat.S_IFMT(found.st_mode)],
            stat.S_IMODE(found.st_mode),
            found.st_uid,
            found.st_gid,
            found.st_mtime_ns // 10**9,
            device=found.st_rdev,
        )
        if file is not None:
            for name in os.listxattr(file):
                if name in (overlay.attribute("redirect"), overlay.attribute("metacopy")):
                    raise Error(
                        f"part of {shown(b'/' + path)} lies in another layer, since this host's "
                        "overlay module has redirect_dir or metacopy on\n"
                        "Copy it within the container, and put the copy in its place."
                    )
                key = os.fsencode(name)
                # A pax record's key ends at the first "=".
                is_kept = metadata.is_kept(key, EntryKind.FILE) and b"=" not in key
                if is_kept and (value := _attribute(file, name)) is not None:
                    header.attributes[key] = value
        self.revise(header)
        return header


def _attribute(file: int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


def _read(file: int, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, even of a file that grows or shrinks meanwhile."""
    done = 0
    while done < size and (piece := os.pread(file, min(PIECE, size - done), done)):
        done += len(piece)
        yield piece
    yield from zeros(size - done)
