"""Which of NVML's devices are the GPUs that Slurm gave a step.

Slurm numbers a node's GPUs by their files, or in PCI order if it knows their links. NVML's order
is the latter, but under a device cgroup it lists only the allowed GPUs, and counts those from 0.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from asynccontainer.settings.batch import GpuT

_USUAL_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")
_RANGES = re.compile(r"\[([0-9,-]+)\]")


class GresLayout(NamedTuple):
    """What gres.conf says of this node. With no `minors`, Slurm has every GPU."""

    minors: list[int]
    in_pci_order: bool


def own_gpus(gpus: Sequence[GpuT], numbers: Sequence[int], dev: Path) -> list[GpuT]:
    """The GPUs that Slurm's `numbers` mean.

    Raises LookupError rather than guess, since a wrong GPU would be another job's.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    named = [gpu for gpu in gpus if gpu.uuid and gpu.uuid in visible]
    if named and len(named) == len(visible) <= len(numbers):
        return named
    layout = read_layout()
    listed = [gpu for gpu in gpus if not layout or gpu.minor in (layout.minors or [gpu.minor])]
    # A device cgroup answers access(2) too, which wakes no GPU.
    allowed = [
        gpu
        for gpu in listed
        if not gpu.partitioned or gpu.mig
        if not _is_denied(dev / f"nvidia{gpu.minor}")
    ]
    # NVML also omits a GPU that has failed, and the others are no more the job's for that.
    nodes = [
        node
        for node in dev.glob("nvidia[0-9]*")
        if not (layout and layout.minors) or node.name in [f"nvidia{m}" for m in layout.minors]
    ]
    if max(len(allowed), sum(not _is_denied(node) for node in nodes)) <= len(numbers):
        return allowed
    if any(gpu.mig for gpu in allowed):
        raise LookupError("CUDA_VISIBLE_DEVICES does not name the job's MIG slices by UUID")
    by_pci = [gpu.minor for gpu in listed]
    if layout is None and by_pci != sorted(by_pci):
        raise LookupError("gres.conf cannot be read, and this node's minors are not in PCI order")
    if layout and layout.minors and not layout.in_pci_order:
        order = sorted(layout.minors)
    elif len(list(dev.glob("nvidia[0-9]*"))) > len(gpus):
        raise LookupError("the task can open more GPUs than it has, and NVML lists not all of them")
    else:
        order = by_pci
    if max(numbers) >= len(order):
        raise LookupError(f"Slurm's GPU {max(numbers)} is not among this node's {len(order)}")
    minors = {order[each] for each in numbers}
    return [gpu for gpu in allowed if gpu.minor in minors]


def _is_denied(node: Path) -> bool:
    return node.exists() and not os.access(node, os.R_OK)


def read_layout() -> GresLayout | None:
    """What the node's gres.conf says, or None if that cannot be read."""
    stated = os.environ.get("SLURM_CONF")
    for directory in [*([os.path.dirname(stated)] if stated else []), *_USUAL_DIRECTORIES]:
        try:
            text = Path(directory, "gres.conf").read_text(errors="replace")
        except OSError:
            continue
        return parse_layout(text, os.environ.get("SLURMD_NODENAME", ""))
    return None


def parse_layout(text: str, node: str) -> GresLayout | None:
    """What gres.conf says of a node's GPUs, or None if it says nothing that can be followed."""
    minors, detects, has_links = [], {}, False
    for line in re.sub("#.*", "", text).replace("\\\n", "").splitlines():
        if line.lower().split()[:1] == ["include"]:
            return None
        pairs = re.findall(r'(\w+)\s*=\s*"?([^\s"]*)', line)
        fields = {key.lower(): value for key, value in pairs}
        if "nodename" in fields and node not in _expand(fields["nodename"]):
            continue
        if "autodetect" in fields:
            detects["nodename" in fields] = fields["autodetect"].lower() != "off"
        if fields.get("name", "").lower() == "gpu":
            has_links |= "links" in fields
            paths = _expand(fields.get("file", ""))
            minors += [int(hit[1]) for path in paths if (hit := re.search(r"nvidia(\d+)$", path))]
    is_detected = detects.get(True, detects.get(False, False))  # The node's own line wins.
    return GresLayout(minors, is_detected or has_links) if minors or is_detected else None


def _expand(hostlist: str) -> list[str]:
    """The names in a host list: a[08-10],b is a08, a09, a10 and b."""
    names = []
    for item in re.findall(r"(?:\[[^]]*\]|[^,])+", hostlist):
        if not (ranges := _RANGES.search(item)):
            names.append(item)
            continue
        for first, last in re.findall("([0-9]+)-?([0-9]*)", ranges[1]):
            for number in range(int(first), int(last or first) + 1):
                names += _expand(item.replace(ranges[0], str(number).zfill(len(first)), 1))
    return names
