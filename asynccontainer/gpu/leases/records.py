"""The lease directory's format, which engines of every release share.

A lease is the file UUID.ENGINE.CONTAINER.json. Its name alone says what is held, so a record that
cannot be read can still keep its GPU from being granted twice. A drain or a fault is the file
UUID.KIND.UID.mark. Files are replaced whole, by rename. Other users may have written them, so
reading is bounded and never waits.
"""

import errno
import os
import re
import secrets
import stat
import time
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Literal, NamedTuple, TypeVar

import msgspec

from asynccontainer.gpu.shares import Holding, Portion
from asynccontainer.gpu.taints import Taint
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.process import Identity, boot_id

_NAME = re.compile(r"([\w-]+)\.([\w-]+)\.([\w-]+)\.json", re.ASCII)
_SHARE = re.compile(r"[1-9][0-9]{0,23}/[1-9][0-9]{0,23}")
_MAX_SIZE = 1 << 12
MOST_ENTRIES = 4096
# A read that fails with one of these says nothing about what was to be read.
OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# The sticky bit keeps a file from the cleaner of /tmp.
_MODE = 0o1644
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_UNSEEN = (FileNotFoundError, ProcessLookupError, PermissionError)
_Content = TypeVar("_Content")


class LeaseKey(NamedTuple):
    """What a lease is about: a device, and the engine and container that hold it."""

    uuid: str
    engine: str
    container: str

    @classmethod
    def parse(cls, name: str) -> "LeaseKey | None":
        """The key in a file's name, if that is a lease's."""
        match = _NAME.fullmatch(name)
        return cls(*match.groups()) if match else None

    @property
    def name(self) -> str:
        """The name of the lease's file."""
        return f"{self.uuid}.{self.engine}.{self.container}.json"


class LeaseRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A lease's content. It is live while `engine`, `init` (the pid 1) or `shim` is."""

    version: Literal[1]
    # An exact fraction of the GPU, such as "1/10". Any share rules out a grant of the whole.
    share: str
    # The pids mean something only in this pid namespace, until the next boot.
    boot: str
    pid_namespace: int
    engine: Identity | None
    init: Identity | None
    # Only holders of one group share a GPU.
    group: str = ""
    # When it was granted, in Unix time.
    since: float | None = None
    # The owner's own process that stands for a container of Docker's, whose pid 1 is root's.
    shim: Identity | None = None

    def __post_init__(self) -> None:
        if not all(0 < process.pid < 1 << 31 for process in self.processes):
            raise ValueError("no pid")

    @classmethod
    def whole(
        cls, engine: Identity | None, init: Identity | None, shim: Identity | None = None
    ) -> "LeaseRecord":
        """A lease of a whole device, for processes of this boot and pid namespace."""
        return cls(
            version=1,
            share="1",
            boot=boot_id(),
            pid_namespace=_pid_namespace(),
            engine=engine,
            init=init,
            shim=None if shim == init else shim,
        )

    def of(self, holding: Holding) -> "LeaseRecord":
        """The same lease, for the share of this holding."""
        share, group = str(holding.portion.share), holding.portion.group
        return msgspec.structs.replace(self, share=share, group=group, since=holding.since)

    def holding(self, container: str, owner: int | None = None) -> Holding:
        """What the lease holds. A share that cannot be read counts as the whole."""
        share = Fraction(self.share if _SHARE.fullmatch(self.share) else 1)
        since = self.since if self.since and 0 < self.since <= time.time() else None
        return Holding(container, Portion(min(share, Fraction(1)), self.group), since, owner)

    @property
    def processes(self) -> list[Identity]:
        """The processes that keep the lease live."""
        return [process for process in (self.engine, self.init, self.shim) if process]

    @property
    def is_out_of_sight(self) -> bool:
        """Whether its processes are in another pid namespace."""
        return self.boot == boot_id() and self.pid_namespace != _pid_namespace()


def list_names(directory: int) -> list[str]:
    """The directory's entries. It stops at one more than `MOST_ENTRIES`."""
    with os.scandir(directory) as entries:
        return [entry.name for entry in islice(entries, MOST_ENTRIES + 1)]


def is_process_of(uid: int, pid: int) -> bool:
    """Whether that user runs the process, or its parent: a pid 1 may have a subordinate id.

    Where /proc hides other users' processes, any process may be theirs.
    """
    try:
        its_uid, parent = _uid_and_parent(pid)
    except _UNSEEN:
        return os.geteuid() != 0
    with suppress(*_UNSEEN):
        return its_uid == uid or _uid_and_parent(parent)[0] == uid
    return False


def _uid_and_parent(pid: int) -> tuple[int, int]:
    with open(f"/proc/{pid}/status", "rb") as file:
        fields = dict(line.split(b":", 1) for line in file)
    return int(fields[b"Uid"].split()[0]), int(fields[b"PPid"])


def read_file(
    directory: int, name: str, kind: type[_Content]
) -> tuple[_Content | None, int] | None:
    """Its content, which is None if it is damaged, and its owner's uid.

    None if there is no such file: a link or a FIFO is none, nor is what a power cut left.
    """
    try:
        found = os.stat(name, dir_fd=directory, follow_symlinks=False)
        if not stat.S_ISREG(found.st_mode):
            return None
        try:
            with held(os.open(name, _READ, dir_fd=directory)) as file:
                content = msgspec.json.decode(os.read(file, _MAX_SIZE), type=kind)
                return content, os.fstat(file).st_uid
        except (OSError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno in OUR_SHORTAGES:
                raise
        os.stat(name, dir_fd=directory, follow_symlinks=False)  # It may just have been released.
    except (FileNotFoundError, PermissionError):
        return None
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return (None, found.st_uid) if found.st_mtime >= booted else None


def read_own(directory: int, name: str, kind: type[_Content]) -> _Content | None:
    """The content of a file of this user's, if it is whole."""
    content, uid = read_file(directory, name, kind) or (None, None)
    return content if uid == os.geteuid() else None


def write_file(directory: int, name: str, content: LeaseRecord | Taint, engine: str) -> None:
    """Replace a file whole."""
    draft = f".{engine}.{secrets.token_hex(8)}"  # Nobody can have taken this name.
    try:
        created = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=directory, mode=0o644)
        with open(created, "wb") as file:
            os.fchmod(created, _MODE)
            file.write(msgspec.json.encode(content))
        os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError:
        remove_file(directory, draft)
        raise


def remove_drafts(directory: int, engine: str) -> None:
    """Remove the half-written files that the engine's last run left."""
    for name in list_names(directory):
        if name.startswith(f".{engine}."):
            with suppress(OSError):
                os.unlink(name, dir_fd=directory)


def remove_file(directory: int, name: str) -> None:
    """Remove a file, if it is there."""
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory)


@cache
def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino
