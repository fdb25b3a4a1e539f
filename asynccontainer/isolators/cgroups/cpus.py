"""Which CPUs a container runs on, and its weight among the containers beside it."""

import os
from collections.abc import Set

from asynccontainer.errors import Error
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.linux.cgroups import read, write
from asynccontainer.spec.cpusets import parse_list, show_list

DEFAULT_SHARES = 1024
_DEFAULT_WEIGHT, _MOST_WEIGHT = 100, 10_000


def check_cpuset(cpuset: str) -> None:
    """Refuse CPUs on which the engine itself may not run."""
    _require_within(cpuset, os.sched_getaffinity(0))


def confine(cgroup: Cgroup, cpuset: str) -> None:
    """Keep a new cgroup to these CPUs."""
    # v2 would take CPUs that its parent lacks, and then run it on others.
    name = "cpuset.effective_cpus" if cgroup.version == 1 else "cpuset.cpus.effective"
    _require_within(cpuset, parse_list(read(cgroup.directory, name)))
    write(cgroup.directory, "cpuset.cpus", cpuset)


def weigh(cgroup: Cgroup, shares: int) -> None:
    """Set its weight. v2's is in proportion to the shares, so that ratios are as on v1."""
    if cgroup.version == 1:
        write(cgroup.directory, "cpu.shares", shares)
    else:
        weight = round(shares * _DEFAULT_WEIGHT / DEFAULT_SHARES)
        write(cgroup.directory, "cpu.weight", min(max(weight, 1), _MOST_WEIGHT))


def _require_within(cpuset: str, allowed: Set[int]) -> None:
    if lacking := parse_list(cpuset) - allowed:
        raise Error(
            f"resources.cpuset names the CPUs {show_list(lacking)}, which containers may not use\n"
            f"Choose among {show_list(allowed)}."
        )
