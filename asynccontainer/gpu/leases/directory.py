"""The lease directory and its members, opened so that no other user can steer a write.

A directory's owner can remove whatever is in it, so an engine writes only in one that is its user's
or root's. Where anybody may make directories, as in /tmp, each further user keeps one beside the
first: DIR.SUFFIX. Every engine reads them all.

By default, root's and the users' lease directories count as one. Each file then has backups, which
outlast a cleaning of /tmp or /run while no engine is there to write the file again.
"""

import errno
import os
import secrets
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from asynccontainer.errors import Error, HostError
from asynccontainer.gpu.leases.records import OUR_SHORTAGES
from asynccontainer.linux.descriptors import held
from asynccontainer.settings.parsed import ROOT_LEASE_DIR, USER_LEASE_DIR

# /var/tmp outlasts a reboot. /run/lock is seen from a service or login with a private /tmp.
BACKUP_DIRS = (Path("/var/tmp/asynccontainer-leases"), Path("/run/lock/asynccontainer-leases"))
_DEFAULTS = (ROOT_LEASE_DIR, USER_LEASE_DIR)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_LINKS = 40
# Root looks no further in a directory that anybody can fill.
_MOST_NEIGHBOURS = 20_000
# An engine needs one directory, and a user who makes thousands must not slow the others down.
_MOST_OF_A_USER = 4


class LeaseDirectory:
    """The directories that one engine writes and reads."""

    def __init__(self, lease_dir: Path) -> None:
        self._lease_dir = lease_dir
        self.backups = [LeaseDirectory(path) for path in BACKUP_DIRS if lease_dir in _DEFAULTS]
        # Where this engine writes, once `open_own` has run.
        self.own = lease_dir

    @contextmanager
    def open_own(self) -> Iterator[int]:
        """This engine's directory, made if need be."""
        # A /var/tmp of our making would shut other users out.
        create = self._lease_dir not in BACKUP_DIRS
        with held(_walk(self._lease_dir.parent, create)) as parent:
            directory = self._choose(parent)
        with held(directory):
            yield directory

    def readable(self, but: Path | None = None) -> Iterator[tuple[Path, int]]:
        """Every directory that this engine must heed and can read. None is made."""
        for lease_dir in (*_DEFAULTS, *BACKUP_DIRS) if self.backups else (self._lease_dir,):
            yield from _members(lease_dir, but)

    def _choose(self, parent: int) -> int:
        if not _is_common(parent):
            return _open_trusted(parent, self._lease_dir)
        for path in self._candidates(parent):
            with suppress(Error, NotADirectoryError, PermissionError):
                directory, self.own = _open_trusted(parent, path), path
                return directory
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _candidates(self, parent: int) -> Iterator[Path]:
        path = self._lease_dir
        yield self.own
        for name in _names(parent, path.name):
            with suppress(FileNotFoundError):
                if os.lstat(name, dir_fd=parent).st_uid == os.geteuid():
                    yield path.with_name(name)
        yield path.with_name(f"{path.name}.{os.geteuid()}")
        yield path.with_name(f"{path.name}.{os.geteuid()}-{secrets.token_hex(8)}")


def _members(path: Path, but: Path | None) -> Iterator[tuple[Path, int]]:
    """The readable directories of a lease directory."""
    try:
        parent = _walk(path.parent)
    except (Error, FileNotFoundError, NotADirectoryError, PermissionError):
        return
    counts: Counter[int] = Counter()
    with held(parent):
        for name in (path.name, *(_names(parent, path.name) if _is_common(parent) else ())):
            if (member := path.parent / name) == but:
                continue
            try:
                directory = _open_directory(parent, member)
            except (Error, OSError) as error:
                if isinstance(error, OSError) and error.errno in OUR_SHORTAGES:
                    raise
                continue
            with held(directory):
                counts[owner := os.fstat(directory).st_uid] += 1
                if counts[owner] <= _MOST_OF_A_USER or owner in trusted_uids():
                    yield member, directory


def _names(parent: int, first: str) -> list[str]:
    most = _MOST_NEIGHBOURS if os.geteuid() == 0 else None
    with held(os.open(".", _DIRECTORY, dir_fd=parent)) as listed, os.scandir(listed) as entries:
        names = [entry.name for entry in islice(entries, most)]
    if len(names) == most:  # A lease counts only while its owner has a process.
        names += (f"{first}.{uid}" for uid in _uids_with_processes())
    return sorted({name for name in names if name.startswith(f"{first}.")})


def _uids_with_processes() -> set[int]:
    import psutil  # Slow to load, and seldom needed.

    return {uids.real for each in psutil.process_iter(["uids"]) if (uids := each.info["uids"])}


def _open_trusted(parent: int, path: Path) -> int:
    try:
        directory = _open_directory(parent, path)
    except FileNotFoundError:
        _make_directory(parent, path.name)
        directory = _open_directory(parent, path)
    found = os.fstat(directory)
    is_open = found.st_mode & (0o002 if found.st_gid == os.getegid() else 0o022)
    if found.st_uid not in trusted_uids():
        cause = f"it belongs to uid {found.st_uid}, who could remove them"
    elif is_open and not found.st_mode & stat.S_ISVTX:
        cause = "other users could remove them"
    elif not os.access(".", os.W_OK, dir_fd=directory):
        cause = "this user cannot write there"
    else:
        return directory
    os.close(directory)
    raise HostError(
        f"cannot keep GPU leases in {path}: {cause}\n"
        f"To share it, run `sudo install -d -o root -m 1777 {path}`; or give another --lease-dir."
    )


def _open_directory(parent: int, path: Path) -> int:
    try:
        return os.open(path.name or ".", _DIRECTORY, dir_fd=parent)
    except NotADirectoryError:  # Perhaps a link.
        with held(_walk(path)) as place:
            return os.open(".", _DIRECTORY, dir_fd=place)


def _make_directory(parent: int, name: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(name, 0o755, dir_fd=parent)
        with held(os.open(name, _DIRECTORY, dir_fd=parent)) as made:
            if os.fstat(made).st_uid == os.geteuid():
                os.fchmod(made, 0o755)  # Whatever the umask: other users' engines must read it.


def _walk(path: Path, create: bool = False) -> int:
    """Open a directory, following only the links that are this user's or root's."""
    here, rest, links = os.open("/", os.O_PATH), list(path.absolute().parts[1:]), 0
    try:
        while rest:
            name = rest.pop(0)
            try:
                inner = _open_child(here, name, create)
            except NotADirectoryError:
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path)) from None
                rest[:0] = _trusted_link(here, name, path).parts
            else:
                os.close(here)
                here = inner
        return os.dup(here)
    finally:
        os.close(here)


def _open_child(parent: int, name: str, create: bool) -> int:
    """Open a directory in `parent`. A link raises NotADirectoryError."""
    try:
        return os.open(name, os.O_PATH | _DIRECTORY, dir_fd=parent)
    except FileNotFoundError:
        if not create:
            raise
    _make_directory(parent, name)
    return _open_child(parent, name, create=False)


def _trusted_link(parent: int, name: str, goal: Path) -> Path:
    with held(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as entry:
        found = os.fstat(entry)
        if not stat.S_ISLNK(found.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), name)
        if found.st_uid not in trusted_uids():
            raise HostError(
                f"the way to {goal} leads through {name!r}, a link that uid "
                f"{found.st_uid} made\nRemove it, or give another --lease-dir."
            )
        return Path(os.readlink("", dir_fd=entry))


def trusted_uids() -> set[int]:
    """This user's uid and root's. In a user namespace, the host's root is the owner of /."""
    return {0, os.geteuid(), os.stat("/").st_uid}


def _is_common(directory: int) -> bool:
    """Whether anybody may add an entry, and only its owner remove it."""
    return os.fstat(directory).st_mode & 0o1002 == 0o1002
