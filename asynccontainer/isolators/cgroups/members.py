"""The cgroups that bound the members of a shared agent: their pool, and one in it for each member.

A member's container is at PARENT/asynccontainer-ENGINE.members/UID/CONTAINER. The kernel gives
sibling cgroups equal CPU time, so a member gains nothing by running more containers.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from asynccontainer.auth.principal import Member
from asynccontainer.auth.quotas import Quota
from asynccontainer.errors import Error, HostError
from asynccontainer.isolators.base import Workload
from asynccontainer.isolators.cgroups import controls
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.isolators.cgroups.parents import Parent
from asynccontainer.isolators.cgroups.removal import unless_gone
from asynccontainer.linux.cgroups import read
from asynccontainer.spec.units import show_size

# The quota that each controller enforces.
QUOTAS = {"cpu": "cpus", "memory": "memory", "pids": "pids"}

_POOL_SUFFIX = ".members"
_LEAST_RESERVE, _MOST_RESERVE = 1 << 29, 1 << 34
# A container's init and its command.
_PIDS_TO_START = 2


def pool_memory(total: int) -> int:
    """The memory that members may use together, on a host that has `total` bytes."""
    reserve = min(max(total // 10, _LEAST_RESERVE), _MOST_RESERVE)
    return total - min(reserve, total // 2)


def check_memory(asked: int, parent: Parent) -> None:
    """Raise Error if the members' pool beneath `parent` could never hold that many bytes."""
    cgroup = Cgroup(parent.hierarchy.version, parent.directory)
    while not os.path.isdir(cgroup.directory):  # The first launch makes it.
        cgroup = cgroup.parent
    if asked > (size := pool_memory(_host_memory(cgroup))):
        raise Error(
            f"the spec asks for {show_size(asked)} of memory, but members' containers have "
            f"{show_size(size)} in all\nLower resources.memory."
        )


def parent_for(member: Member, parent: Parent, engine_id: str) -> Parent:
    """The member's own cgroup beneath `parent`, in a hierarchy where that bounds something."""
    if parent.hierarchy.controllers.isdisjoint(QUOTAS):
        return parent
    pool = f"{parent.directory}/asynccontainer-{engine_id}{_POOL_SUFFIX}"
    return parent._replace(directory=f"{pool}/{member.uid}")


def member_cgroups(container: Mapping[str, Cgroup]) -> dict[str, Cgroup]:
    """By controller, the member's cgroups above a container's. Root's containers have none."""
    return {
        name: each.parent
        for name, each in container.items()
        if name in QUOTAS and each.parent.parent.directory.endswith(_POOL_SUFFIX)
    }


def required_by(quota: Quota) -> set[str]:
    """The controllers without which this quota would not hold."""
    return {name for name, key in QUOTAS.items() if getattr(quota, key) is not None}


def bound(
    member: Member,
    quota: Quota,
    own: Mapping[str, Cgroup],
    running: Iterable[tuple[Workload, Mapping[str, Cgroup]]],
) -> None:
    """Set the limits of the pool and of the member's `own` cgroups, which hold those `running`.

    Raises HostError, once all else is set, if the member uses more memory than its quota.
    """
    if pids := own.get("pids"):
        total = _host_pids(pids.parent.parent)
        controls.cap_pids(pids.parent, total * 3 // 4)
        controls.cap_pids(pids, quota.pids or total // 4)
    if cpu := own.get("cpu"):
        capped = [(each["cpu"], workload.spec.resources.cpus) for workload, each in running]
        _bound_cpus(cpu, quota.cpus, [(each, cpus) for each, cpus in capped if cpus])
    if memory := own.get("memory"):
        size = pool_memory(_host_memory(memory.parent.parent))
        if controls.resize_memory(memory.parent, size):
            controls.slow_down_near(memory.parent, size)
        if not controls.resize_memory(memory, quota.memory):
            assert quota.memory
            raise HostError(
                f"no room in {member.name}'s quota (memory = {show_size(quota.memory)}): "
                f"{show_size(controls.memory_held(memory))} in use"
            )


def check_room(member: Member, own: Mapping[str, Cgroup]) -> None:
    """Raise HostError if a container could not start its command for lack of pids."""
    if pids := own.get("pids"):
        for cgroup, whose in (pids, f"{member.name}'s"), (pids.parent, "members'"):
            used, most = (
                int(read(cgroup.directory, name)) for name in ("pids.current", "pids.max")
            )
            if used + _PIDS_TO_START > most:
                raise HostError(f"{whose} containers are using {used} of their {most} pids")


def _bound_cpus(own: Cgroup, most: float | None, capped: list[tuple[Cgroup, float]]) -> None:
    if own.version == 2:
        controls.cap_cpus(own, most)
    elif not controls.has_cpu_cap_v1(own, most):
        # v1 refuses a cap below that of a child, so the containers' caps go down first.
        for cgroup, cpus in capped:
            with unless_gone():
                controls.cap_cpus(cgroup, min(cpus, most or cpus))
        controls.cap_cpus(own, most)
        for cgroup, cpus in capped:
            with unless_gone():
                controls.cap_cpus(cgroup, cpus)


def _host_pids(parent: Cgroup) -> int:
    kernel = [int(read("/proc/sys/kernel", name)) for name in ("pid_max", "threads-max")]
    return min(kernel + _limits_from(parent, "pids.max"))


def _host_memory(parent: Cgroup) -> int:
    return min([controls.HOST_MEMORY, *_limits_from(parent, controls.MEMORY_LIMIT[parent.version])])


def _limits_from(cgroup: Cgroup, name: str) -> list[int]:
    """The numbers in that file of this cgroup and of those above it."""
    values = []
    with suppress(FileNotFoundError):  # The root cgroup has no limits.
        while True:
            values.append(read(cgroup.directory, name).strip())
            cgroup = cgroup.parent
    return [int(value) for value in values if value != "max"]
