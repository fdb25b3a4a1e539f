"""Capping a container's GPU memory through the dmem controller, which only v2 has."""

import re
from contextlib import suppress

from asynccontainer.errors import Error
from asynccontainer.linux.cgroups import find_hierarchies, read, write

# The driver pads the PCI domain to eight digits, where sysfs has four.
_REGION = re.compile(r"^nvidia/0*([0-9a-f]{4,}:[0-9a-f:.]+)/vidmem(?= )", re.I | re.M)


def regions(listing: str) -> dict[str, str]:
    """By bus id, the regions of NVIDIA's GPUs in the text of a dmem file."""
    return {found[1].lower(): found[0] for found in _REGION.finditer(listing)}


def check_driver() -> None:
    """Refuse a driver that has registered no GPU. Only the host's root cgroup can tell."""
    for each in find_hierarchies():
        with suppress(FileNotFoundError):
            if not regions(read(each.top, "dmem.capacity")):
                raise _unknown("any GPU")


def cap(directory: str, bus_id: str | None, size: int) -> None:
    """Cap the cgroup's memory on the GPU with that bus id."""
    region = regions(read(directory, "dmem.max")).get(bus_id or "")
    if region is None:
        raise _unknown(f"the GPU at {bus_id or 'an unknown address'}")
    write(directory, "dmem.max", f"{region} {size}")


def _unknown(what: str) -> Error:
    return Error(
        f"cannot enforce resources.gpus.memory: the NVIDIA driver has not registered {what} with "
        "the dmem cgroup controller\nIt takes driver 615 or later. Or leave the cap out."
    )
