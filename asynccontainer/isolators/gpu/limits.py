"""The limits that depend on which GPUs a container got, and that its cgroups enforce."""

import os
from collections.abc import Sequence

from asynccontainer.errors import Error
from asynccontainer.gpu.devices import Device
from asynccontainer.isolators.base import Workload
from asynccontainer.isolators.cgroups import cpuset, dmem
from asynccontainer.isolators.cgroups.isolator import explained, recorded_cgroups
from asynccontainer.linux.cgroups import read
from asynccontainer.spec import GpuRequest

_NODES = "/sys/devices/system/node"


def check(request: GpuRequest, candidates: Sequence[Device]) -> None:
    """Refuse a cap on GPU memory that cannot be enforced."""
    if not request.memory:
        return
    if request.mps or any(device.mig for device in candidates):
        cause = "dmem knows whole GPUs, and a MIG slice has a size of its own"
        if request.mps:
            cause = "an MPS server, which is outside the container, may be charged instead"
        raise Error(f"cannot enforce resources.gpus.memory: {cause}\nLeave the cap out.")
    dmem.check_driver()


def enforce(workload: Workload, request: GpuRequest, devices: Sequence[Device]) -> None:
    """Write the limits to the container's cgroups, which exist and are still empty."""
    cgroups = recorded_cgroups(workload)
    with explained("enforce the limits in resources.gpus"):
        if request.memory:
            for device in devices:
                dmem.cap(cgroups["dmem"].directory, device.bus_id, request.memory)
        if request.cpu_affinity:
            host = _cpus_by_node()
            nodes = {node for device in devices for node in nodes_of(device, host)}
            cpus = {cpu for node in nodes for cpu in host.get(node, ())}
            cpuset.confine(cgroups["cpuset"], cpus, nodes)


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
        return {0: cpuset.parse_list(read("/sys/devices/system/cpu", "online"))}
    return {
        node: cpuset.parse_list(read(f"{_NODES}/node{node}", "cpulist"))
        for node in cpuset.parse_list(read(_NODES, "online"))
    }
