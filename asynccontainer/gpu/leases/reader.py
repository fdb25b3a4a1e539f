"""Reading a lease directory: which of other engines' leases count, and when to read again."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Set
from pathlib import Path
from typing import NamedTuple

from asynccontainer.errors import HostError
from asynccontainer.gpu.leases import records
from asynccontainer.gpu.leases.directory import trusted_uids
from asynccontainer.gpu.leases.records import LeaseKey, LeaseRecord, read_file
from asynccontainer.gpu.shares import Holding
from asynccontainer.gpu.taints import Taint, TaintKey
from asynccontainer.linux import inotify
from asynccontainer.linux.process import Identity, has_ended, open_process

_REREADS = 8
# An engine spends no more time and descriptors on another user, however many leases that writes.
_MOST_OF_A_USER = 1024


class Lease(NamedTuple):
    """Another engine's lease that counts. `owner` is a uid.

    It has no `record` if that is damaged or of a later release.
    """

    key: LeaseKey
    owner: int
    directory: Path
    record: LeaseRecord | None
    # Whether its container has a live process.
    has_started: bool = False

    @property
    def holding(self) -> Holding:
        """What it holds: the whole device, if its record cannot be read."""
        container, owner = self.key.container, None if self.owner == os.geteuid() else self.owner
        if self.record is None:
            return Holding(container, owner=owner)
        return self.record.holding(container, owner)

    @property
    def is_unwatchable(self) -> bool:
        """Whether only its removal will end it, since its processes cannot be followed."""
        return self.record is None or self.record.is_out_of_sight


class LeaseReader:
    """What a lease directory held when it was last read. `on_event` is called when that is stale.

    A lease of root's or of this user's counts until it is known to be dead. Any other user's counts
    only if it can be read and names a live process of that user.
    """

    def __init__(self, on_event: Callable[[], None]) -> None:
        self._on_event = on_event
        # By owner too, so that a lease and its backup are one, and nobody can mask another's.
        self.leases: dict[tuple[int, LeaseKey], Lease] = {}
        # The leases whose holders have gone.
        self.dead: list[tuple[Path, LeaseKey]] = []
        # This user's and root's, each with its owner.
        self.taints: list[tuple[TaintKey, Taint, int]] = []
        # Whether a change may come with no event.
        self.is_deaf = False
        self._pidfds: dict[Identity, int] = {}
        # The inotify descriptor, from the first reading on.
        self.watcher: int | None = None

    def read(self, directories: Iterable[tuple[Path, int]], ours: Container[LeaseKey]) -> None:
        """Read the directories, the engine's own first. Its leases, `ours`, are left out."""
        self.take_changes()  # This reading covers them.
        self.is_deaf = False
        trusted = trusted_uids()
        leases: dict[tuple[int, LeaseKey], Lease] = {}
        dead, taints = [], []
        counts: Counter[int] = Counter()
        listed: Counter[int] = Counter()

        def add(lease: Lease) -> None:
            known = leases.get((lease.owner, lease.key))
            if known is None:
                counts[lease.owner] += 1
            if known is None or lease.has_started > known.has_started or known.record is None:
                leases[lease.owner, lease.key] = lease

        def has_room(owner: int) -> bool:
            return owner in trusted or counts[owner] < _MOST_OF_A_USER

        for place, (path, directory) in enumerate(directories):
            directory_uid = os.fstat(directory).st_uid
            names = self._watch_and_list(directory)
            if place == 0 and len(names) > records.MOST_ENTRIES:
                raise HostError(
                    f"cannot read the GPU leases in {path}: it has over {records.MOST_ENTRIES} "
                    "files\nRemove those that are no leases, or give another --lease-dir."
                )
            if directory_uid not in trusted:
                names = names[: _MOST_OF_A_USER - listed[directory_uid]]
                listed[directory_uid] += len(names)
            for name in names:
                if (key := LeaseKey.parse(name)) and (
                    directory_uid not in trusted or key not in ours
                ):
                    lease, is_dead = self._read_lease(path, directory, key, trusted, has_room)
                    if lease:
                        add(lease)
                    elif is_dead:
                        dead.append((path, key))
                elif directory_uid in trusted and (about := TaintKey.parse(name)):
                    taint, owner = read_file(directory, name, Taint) or (None, -1)
                    if taint and owner in trusted:
                        taints.append((about, taint, owner))
        # An engine releases only what has ended, so a lease that went sooner was cleaned away.
        for known, lost in self.leases.items():
            is_lost = known not in leases and lost.key not in ours and has_room(lost.owner)
            if is_lost and lost.record and not lost.is_unwatchable:
                lease = self._if_live(lost, lost.record, lost.owner in trusted)
                if lease and lease.has_started:
                    add(lease)
        self.leases, self.dead, self.taints = leases, dead, taints
        kept = (each.record for each in leases.values() if each.record)
        self._keep_pidfds({process for record in kept for process in record.processes})

    def take_changes(self) -> set[str]:
        """The files that changed since the last call. An empty name may stand for any."""
        names = () if self.watcher is None else inotify.read_changes(self.watcher)
        return {name for name in names if not name or LeaseKey.parse(name) or TaintKey.parse(name)}

    def close(self) -> None:
        """Stop following files and processes."""
        self._keep_pidfds(set())
        if self.watcher is not None:
            _stop_reading(self.watcher)
            self.watcher = None

    def _read_lease(
        self,
        path: Path,
        directory: int,
        key: LeaseKey,
        trusted: Set[int],
        has_room: Callable[[int], bool],
    ) -> tuple[Lease | None, bool]:
        """The lease if it counts, and else whether it is known to be dead."""
        directory_uid, earlier = os.fstat(directory).st_uid, None
        # Its engine may have added a pid 1 and died since we read it, so read it again.
        for _ in range(_REREADS):
            if (found := read_file(directory, key.name, LeaseRecord)) is None:
                break
            # A user can put anybody's file into a directory of their own.
            record, owner = found[0], found[1] if directory_uid in trusted else directory_uid
            lease = Lease(key, owner, path, record)
            if record is None or record.is_out_of_sight or not has_room(owner):
                return lease if owner in trusted else None, False
            if live := self._if_live(lease, record, owner in trusted):
                return live, False
            if record == earlier:
                break
            earlier = record
        return None, True

    def _if_live(self, lease: Lease, record: LeaseRecord, is_trusted: bool) -> Lease | None:
        live = [
            process
            for process in record.processes
            if (is_trusted or records.is_process_of(lease.owner, process.pid))
            and self._follow(process)
        ]
        has_started = record.init in live or record.shim in live
        return lease._replace(has_started=has_started) if live else None

    def _follow(self, process: Identity) -> bool:
        """Whether it is alive. If so, its end is an event."""
        if process in self._pidfds and has_ended(self._pidfds[process]):
            _stop_reading(self._pidfds.pop(process))
        elif process not in self._pidfds:
            if (pidfd := open_process(process, may_be_hidden=True)) is None:
                return False
            self._pidfds[process] = pidfd
            asyncio.get_running_loop().add_reader(pidfd, self._on_exit, process)
        return process in self._pidfds

    def _keep_pidfds(self, processes: Set[Identity]) -> None:
        for process in self._pidfds.keys() - processes:
            _stop_reading(self._pidfds.pop(process))

    def _watch_and_list(self, directory: int) -> list[str]:
        if self.watcher is None:
            self.watcher = inotify.open_watcher()
            asyncio.get_running_loop().add_reader(self.watcher, self._on_files)
        try:
            inotify.watch_directory(self.watcher, f"/proc/self/fd/{directory}")
        except OSError:  # Its owner has just closed it, or this user's watches have run out.
            self.is_deaf = True
        return records.list_names(directory)

    def _on_files(self) -> None:
        if self.take_changes():
            self._on_event()

    def _on_exit(self, process: Identity) -> None:
        _stop_reading(self._pidfds.pop(process))
        self._on_event()


def _stop_reading(descriptor: int) -> None:
    asyncio.get_running_loop().remove_reader(descriptor)
    os.close(descriptor)
