"""Writing a layer's entries into its directory. No call follows a link in a path's last part."""

import errno
import os
import posixpath
import stat
from collections.abc import Iterable
from pathlib import Path

from asynccontainer.errors import Error, error_for
from asynccontainer.images.layers import metadata, overlay
from asynccontainer.images.layers.directories import Directories, ensure_child, look, open_child
from asynccontainer.images.layers.errors import Malformed, shown, too_many_bytes
from asynccontainer.images.layers.recipe import Recorder
from asynccontainer.images.layers.tar import EntryKind, TarEntry, TarReader
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import remove_tree

MAX_ENTRIES = 10_000_000

WHITEOUT = b".wh."
OPAQUE = b".wh..wh..opq"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_CAUSED_BY_THE_LAYER = (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT)


def write_layer(
    pieces: Iterable[bytes], target: str, max_size: int, recipe: Path | None = None
) -> int:
    """Write the tar stream's entries and its `recipe`, and return the bytes of their data.

    A layer in which one entry replaces another gets no recipe.
    """
    with held(os.open(target, os.O_RDONLY | os.O_DIRECTORY)) as root:
        if recipe is None:
            return _Writer(TarReader(pieces), root, None).write_all(max_size)
        with recipe.open("wb") as file:
            recorder = Recorder(pieces, file)
            size = _Writer(TarReader(recorder), root, recorder).write_all(max_size)
            recorder.finish()
    if not recorder.is_usable:
        recipe.unlink()
    return size


class _Writer:
    def __init__(self, tar: TarReader, root: int, recorder: Recorder | None) -> None:
        self._tar = tar
        self._recorder = recorder
        self._directories = Directories(root, self._count_entry)
        self._entries = 0

    def write_all(self, max_size: int) -> int:
        size = 0
        try:
            for entry in self._tar:
                self._count_entry()
                size += entry.stored
                if size > max_size:
                    raise too_many_bytes(max_size)
                try:
                    self._write(entry)
                except OSError as error:
                    raise _explained(error, entry) from error
        finally:
            self._directories.leave()
        return size

    def _count_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise Error(f"it is past the limit of {MAX_ENTRIES:,} entries")

    def _write(self, entry: TarEntry) -> None:
        parent, name = split_path(entry.name)
        if not name:
            # An overlay takes nothing from the top directory of a lower layer.
            if entry.kind is not EntryKind.DIRECTORY:
                raise Malformed(f"{shown(entry.name)} would replace the root directory")
            return
        if b"/" + WHITEOUT in parent:  # AUFS left its own directories in old images.
            return
        if name.startswith(WHITEOUT):
            # umoci also lists the children of a directory that it replaced. They are hidden
            # already, and following a symlink that took its place would hide another directory's.
            if not self._directories.is_replaced(parent):
                _hide(self._directories.enter(parent), name, entry)
            return
        directory = self._directories.enter(parent)
        if entry.kind is EntryKind.DIRECTORY:
            self._note_replacement(directory, name, keeps_directory=True)
            with held(ensure_child(directory, name)) as child:
                metadata.apply(child, entry)
        else:
            try:
                self._create(directory, name, entry)
            except FileExistsError:  # The later entry wins.
                self._note_replacement(directory, name, keeps_directory=False)
                remove_tree(f"/proc/self/fd/{directory}/{os.fsdecode(name)}")
                self._create(directory, name, entry)

    def _note_replacement(self, directory: int, name: bytes, keeps_directory: bool) -> None:
        """Give up the recipe if an entry is about to replace one whose data it may refer to."""
        if self._recorder and (found := look(directory, name)) and not overlay.is_whiteout(found):
            self._recorder.is_usable &= keeps_directory and stat.S_ISDIR(found.st_mode)

    def _create(self, directory: int, name: bytes, entry: TarEntry) -> None:
        """Make anything but a directory, or a device: those come from the spec alone."""
        if entry.kind is EntryKind.FILE:
            with held(os.open(name, _NEW_FILE, 0o600, dir_fd=directory)) as file:
                self._fill(file, entry)
                metadata.apply(file, entry)
        elif entry.kind is EntryKind.SYMLINK:
            os.symlink(entry.link, name, dir_fd=directory)
            metadata.apply_to_symlink(directory, name, entry)
        elif entry.kind is EntryKind.HARD_LINK:
            self._link(directory, name, entry)
        elif entry.kind is EntryKind.FIFO:
            os.mkfifo(name, 0o600, dir_fd=directory)
            with held(os.open(name, os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=directory)) as fifo:
                metadata.apply(fifo, entry)

    def _fill(self, file: int, entry: TarEntry) -> None:
        for offset, length in entry.extents:
            if self._recorder:
                self._recorder.note_extent(b"/".join(split_path(entry.name)), offset, length)
            for view in self._tar.data(length):
                while view:
                    written = os.pwrite(file, view, offset)
                    offset += written
                    view = view[written:]
        if entry.size != entry.stored:
            os.ftruncate(file, entry.size)

    def _link(self, directory: int, name: bytes, entry: TarEntry) -> None:
        parent, original = split_path(entry.link)
        try:
            with held(self._directories.open(parent)) as source:
                found = os.lstat(original, dir_fd=source)
                if overlay.is_whiteout(found) or stat.S_ISDIR(found.st_mode):
                    raise FileNotFoundError
                present = look(directory, name)
                if not (present and os.path.samestat(present, found)):
                    os.link(
                        original,
                        name,
                        src_dir_fd=source,
                        dst_dir_fd=directory,
                        follow_symlinks=False,
                    )
        except (FileNotFoundError, NotADirectoryError):
            raise Malformed(
                f"{shown(entry.name)} is a hard link to {shown(entry.link)}, "
                "which is not a file of the same layer"
            ) from None


def split_path(path: bytes) -> tuple[bytes, bytes]:
    """The directory and the last name, with any ".." above the root dropped as a chroot would."""
    parent, _, name = posixpath.normpath(b"/" + path.lstrip(b"/")).rpartition(b"/")
    return parent, name


def _hide(directory: int, marker: bytes, entry: TarEntry) -> None:
    """A marker hides what the layers below have, and never what its own layer has."""
    name = marker.removeprefix(WHITEOUT)
    if name in (b"", b".", b".."):
        raise Malformed(f"{shown(entry.name)} is a whiteout that names no file")
    if marker == OPAQUE:
        overlay.make_opaque(directory)
    elif name.startswith(WHITEOUT):  # AUFS's own.
        pass
    elif (found := look(directory, name)) is None:
        overlay.make_whiteout(directory, name)
    elif stat.S_ISDIR(found.st_mode):
        with held(open_child(directory, name)) as child:
            overlay.make_opaque(child)


def _explained(error: OSError, entry: TarEntry) -> Error:
    message = f"cannot write {shown(entry.name)}: {os.strerror(error.errno or 0)}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += "\nFree some space, or run `asynccontainer prune`."
    return Malformed(message) if error.errno in _CAUSED_BY_THE_LAYER else error_for(error, message)
