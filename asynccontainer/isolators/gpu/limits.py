"""The limits that depend on which GPUs a container got, and that its cgroups enforce."""

import os
import re
from collections.abc import Sequence, Set
from contextlib import suppress

from asynccontainer.errors import PASSING_ERRNOS, Error, HostError
from asynccontainer.gpu.devices import Device
from asynccontainer.isolators.base import Workload
from asynccontainer.linux.cgroups import find_hierarchies, is_busy_or_gone, read, write
from asynccontainer.spec import GpuRequest
from asynccontainer.spec.cpusets import parse_list, show_list

_NODES = "/sys/devices/system/node"
_NOUNS = {"cpus": "CPUs", "mems": "NUMA nodes"}
# The driver pads the PCI domain to eight digits, where sysfs has four.
_REGION = re.compile(r"^nvidia/0*([0-9a-f]{4,}:[0-9a-f:.]+)/vidmem(?= )", re.I | re.M)


def check(request: GpuRequest, candidates: Sequence[Device]) -> None:
    """Refuse a cap on GPU memory that cannot be enforced."""
    if not request.memory:
        return
    if request.mps or any(device.mig for device in candidates):
        cause = "dmem knows whole GPUs, and a MIG slice has a size of its own"
        if request.mps:
            cause = "an MPS server, which is outside the container, may be charged instead"
        raise Error(f"cannot enforce resources.gpus.memory: {cause}\nLeave the cap out.")
    for each in find_hierarchies():
        with suppress(FileNotFoundError):  # Only the host's root cgroup has this file.
            if not regions(read(each.top, "dmem.capacity")):
                raise _unregistered("any GPU")


def enforce(workload: Workload, request: GpuRequest, devices: Sequence[Device]) -> None:
    """Write the limits to the container's cgroups, which exist and are still empty."""
    cgroups = workload.state_of("cgroups").get("cgroups", {})
    try:
        if request.memory:
            _, directory = cgroups["dmem"]
            for device in devices:
                cap_memory(directory, device.bus_id, request.memory)
        if request.cpu_affinity:
            host = _cpus_by_node()
            nodes = {node for device in devices for node in nodes_of(device, host)}
            cpus = {cpu for node in nodes for cpu in host.get(node, ())}
            version, directory = cgroups["cpuset"]
            _confine(version, directory, cpus, nodes)
    except OSError as error:
        raise (HostError if error.errno in PASSING_ERRNOS or is_busy_or_gone(error) else Error)(
            f"cannot enforce the limits in resources.gpus: {error.filename}: {error.strerror}\n"
            "Check what this host's cgroups allow, or choose another --cgroup-parent."
        ) from None


def regions(listing: str) -> dict[str, str]:
    """By bus id, the regions of NVIDIA's GPUs in the text of a dmem file."""
    return {found[1].lower(): found[0] for found in _REGION.finditer(listing)}


def cap_memory(directory: str, bus_id: str | None, size: int) -> None:
    """Cap the cgroup's memory on the GPU with that bus id, through v2's dmem controller."""
    region = regions(read(directory, "dmem.max")).get(bus_id or "")
    if region is None:
        raise _unregistered(f"the GPU at {bus_id or 'an unknown address'}")
    write(directory, "dmem.max", f"{region} {size}")


def _unregistered(what: str) -> Error:
    return Error(
        f"cannot enforce resources.gpus.memory: the NVIDIA driver has not registered {what} with "
        "the dmem cgroup controller\nIt takes driver 615 or later. Or leave the cap out."
    )


def _confine(version: int, directory: str, cpus: Set[int], nodes: Set[int]) -> None:
    """Keep a cgroup to those CPUs and nodes that its parent allows. With none, v2 gives all."""
    for kind, wanted in (("cpus", cpus), ("mems", nodes)):
        name = f"cpuset.effective_{kind}" if version == 1 else f"cpuset.{kind}.effective"
        allowed = parse_list(read(directory, name))
        if not wanted & allowed:
            raise Error(
                f"cannot enforce resources.gpus.cpu_affinity: the GPUs' {_NOUNS[kind]} are "
                f"{show_list(wanted) or 'none'}, but containers may use only {show_list(allowed)}\n"
                "Leave it out, or name other GPUs in resources.gpus.devices."
            )
        write(directory, f"cpuset.{kind}", show_list(wanted & allowed))


def nodes_of(device: Device, host: dict[int, set[int]]) -> set[int]:
    """The NUMA nodes near a device. `host` has each node's CPUs."""
    if device.numa_node is not None and (host.get(device.numa_node) or not device.cpus):
        return {device.numa_node}
    if nodes := {node for node, cpus in host.items() if cpus.intersection(device.cpus)}:
        return nodes
    if len(host) == 1:  # Firmware seldom names the node where there is no choice.
        return set(host)
    raise Error(
        "cannot enforce resources.gpus.cpu_affinity: the host does not say on which NUMA node "
        f"GPU {device.label} is\nLeave it out."
    )


def _cpus_by_node() -> dict[int, set[int]]:
    if not os.path.isdir(_NODES):  # A kernel without NUMA.
        return {0: parse_list(read("/sys/devices/system/cpu", "online"))}
    return {
        node: parse_list(read(f"{_NODES}/node{node}", "cpulist"))
        for node in parse_list(read(_NODES, "online"))
    }
