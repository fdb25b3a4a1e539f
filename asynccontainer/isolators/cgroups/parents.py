"""Where containers' cgroups go: the one place that chooses, makes and remembers their parents."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from asynccontainer.errors import Error, HostError
from asynccontainer.isolators.base import Host
from asynccontainer.isolators.cgroups import delegation
from asynccontainer.isolators.cgroups.removal import remove_if_empty
from asynccontainer.linux import cgroups
from asynccontainer.linux.cgroups import Hierarchy
from asynccontainer.linux.process import boot_id

# v2 has no controllers of these names: any of its cgroups can filter devices and counts CPU time.
BUILT_INTO_V2 = frozenset({"devices", "cpuacct"})


class Parent(NamedTuple):
    """A cgroup beneath which containers' cgroups go."""

    hierarchy: Hierarchy
    directory: str


def _mounted(pid: int) -> dict[str, Hierarchy]:
    """The hierarchy of each controller, with that process's cgroup in it. v1 goes before v2."""
    found = []
    for each in sorted(cgroups.find_hierarchies(pid), key=lambda each: each.version):
        with suppress(FileNotFoundError):  # Hidden by another mount.
            if each.version == 1:
                os.stat(f"{each.top}/tasks")
                found.append(each)
            else:
                names = BUILT_INTO_V2.union(cgroups.read(each.top, "cgroup.controllers").split())
                own = each.own and each.own.removesuffix(f"/{delegation.LEAF}")
                found.append(each._replace(controllers=names, own=own))
    return {name: each for each in found[::-1] for name in each.controllers}


def _nearest(parent: Parent) -> str:
    """The parent's directory, or else its nearest ancestor that exists."""
    path = delegation.lineage(parent.hierarchy.top, parent.directory)
    return next(filter(os.path.exists, reversed(path)), path[0])


def _is_writable(directory: str) -> bool:
    return os.path.isdir(directory) and os.access(directory, os.W_OK)


def _grants(parent: Parent, controller: str) -> bool:
    hierarchy, nearest = parent.hierarchy, _nearest(parent)
    if not _is_writable(nearest):
        return False
    if hierarchy.version == 1:
        return controller != "devices"
    # v2 moves a process only for a user who may write to the common ancestor of both cgroups.
    ancestor = os.path.commonpath([nearest, hierarchy.own or hierarchy.top])
    if not os.access(f"{ancestor}/cgroup.procs", os.W_OK):
        return False
    outermost = next(filter(_is_writable, delegation.lineage(hierarchy.top, nearest)))
    return controller in BUILT_INTO_V2.union(cgroups.read(outermost, "cgroup.controllers").split())


class Parents:
    """An engine's parent cgroups, in every hierarchy."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._prefix = f"asynccontainer-{host.engine_id}-"
        self._ready: set[Parent] = set()
        self._offers: dict[str, Parent | None] = {}
        self.hierarchies = _mounted(os.getpid())

    def follow(self, pid: int) -> None:
        """Take that process's cgroups for the engine's own."""
        self.hierarchies = _mounted(pid)
        self._offers.clear()
        self._ready.clear()

    def choose(self, controller: str) -> Parent:
        """The parent for that controller, according to --cgroup-parent."""
        hierarchy, stated = self.hierarchies[controller], self._host.settings.cgroup_parent or "."
        base = hierarchy.top if stated.startswith("/") else hierarchy.own
        if base is None:
            raise Error(
                f"the engine's own cgroup is not visible under {hierarchy.top}\n"
                "Give --cgroup-parent an absolute path, such as /asynccontainer."
            )
        return Parent(hierarchy, os.path.normpath(f"{base}/{stated}"))

    def offer(self, controller: str) -> Parent | None:
        """The parent for that controller, if a user who is not root can use it."""
        if controller not in self._offers:
            self._offers[controller] = None
            with suppress(Error, KeyError):
                if _grants(parent := self.choose(controller), controller):
                    self._offers[controller] = parent
        return self._offers[controller]

    def check_writable(self, parent: Parent) -> None:
        """Raise `HostError` if no cgroup can be created beneath the parent."""
        if parent not in self._ready and not _is_writable(nearest := _nearest(parent)):
            raise HostError(
                f"cannot create cgroups in {nearest}\n"
                "Run as root with a writable /sys/fs/cgroup, or choose another --cgroup-parent."
            )

    def child(self, parent_directory: str, container_id: str) -> str:
        """The directory of a container's cgroup."""
        return f"{parent_directory}/{self._prefix}{container_id}"

    def existing_children(self) -> dict[str, str]:
        """The container id of each cgroup that an engine of this state directory has left."""
        return {
            child: name.removeprefix(self._prefix)
            for directory in self._recorded("parents")
            for child in cgroups.children(directory)
            if (name := os.path.basename(child)).startswith(self._prefix)
        }

    async def make(self, parents: Iterable[Parent]) -> None:
        """Make those that are missing, once the next engine is sure to find them."""
        # Another engine may have removed one that it made, while we had nothing in it.
        new = [
            each for each in parents if each not in self._ready or not os.path.isdir(each.directory)
        ]
        if not new:
            return
        paths = [delegation.lineage(each.hierarchy.top, each.directory) for each in new]
        missing = [
            directory for path in paths for directory in path if not os.path.exists(directory)
        ]
        self._host.state.update(
            parents=sorted({*self._recorded("parents"), *(each.directory for each in new)}),
            made=sorted({*self._recorded("made"), *missing}),
            boot=boot_id(),
        )
        await self._host.checkpoint()
        for each in new:
            os.makedirs(each.directory, exist_ok=True)
        self._ready.update(new)

    def tidy(self) -> bool:
        """Remove the empty parents that we made, and forget unused ones. True if any changed."""
        before = self._recorded("parents"), self._recorded("made")
        self._ready.clear()
        made = sorted(each for each in reversed(before[1]) if not remove_if_empty(each))
        parents = sorted({os.path.dirname(child) for child in self.existing_children()})
        self._host.state.update(parents=parents, made=made)
        return (parents, made) != before

    def step_back(self) -> None:
        """Move the engine back into its own v2 cgroup, if it had stepped aside."""
        for each in set(self.hierarchies.values()):
            if each.version == 2 and each.own:
                delegation.step_back(each.own)

    def _recorded(self, key: str) -> list[str]:
        """The paths recorded in this boot. After a reboot, such a path may be somebody else's."""
        state = self._host.state
        return list(state.get(key, ())) if state.get("boot") == boot_id() else []
