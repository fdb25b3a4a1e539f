"""Keeping a container on some CPUs and NUMA nodes, in the terms of v1 and v2."""

from collections.abc import Set

from asynccontainer.errors import Error
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.isolators.cgroups.delegation import lineage
from asynccontainer.linux.cgroups import read, write

_NOUNS = {"cpus": "CPUs", "mems": "NUMA nodes"}


def parse_list(text: str) -> set[int]:
    """The numbers in a list of the kernel's form, such as "0-3,8"."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def _show(numbers: Set[int]) -> str:
    starts = sorted(each for each in numbers if each - 1 not in numbers)
    ends = sorted(each for each in numbers if each + 1 not in numbers)
    spans = zip(starts, ends, strict=True)
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in spans)


def inherit_v1(top: str, directory: str) -> None:
    """Give new v1 cpusets their parents' CPUs and nodes, without which they take no process."""
    path = lineage(top, directory)
    for above, each in zip(path, path[1:], strict=False):  # noqa: RUF007
        for name in ("cpuset.cpus", "cpuset.mems"):
            if not read(each, name).strip():
                write(each, name, read(above, name).strip())


def confine(cgroup: Cgroup, cpus: Set[int], nodes: Set[int]) -> None:
    """Keep it to those CPUs and nodes that its parent allows. With none, v2 would give all."""
    for kind, wanted in (("cpus", cpus), ("mems", nodes)):
        name = f"cpuset.effective_{kind}" if cgroup.version == 1 else f"cpuset.{kind}.effective"
        allowed = parse_list(read(cgroup.directory, name))
        if not wanted & allowed:
            raise Error(
                f"cannot enforce resources.gpus.cpu_affinity: the GPUs' {_NOUNS[kind]} are "
                f"{_show(wanted) or 'none'}, but containers may use only {_show(allowed)}\n"
                "Leave it out, or name other GPUs in resources.gpus.devices."
            )
        write(cgroup.directory, f"cpuset.{kind}", _show(wanted & allowed))
