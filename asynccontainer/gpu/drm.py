"""The /dev/dri nodes of a GPU, through which EGL and Vulkan reach it."""

import os
import stat
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from asynccontainer.gpu.devices import Card
from asynccontainer.runtime.plan import Node


def drm_nodes(dev: Path, cards: Iterable[Card], capabilities: Set[str]) -> Iterator[Node]:
    if capabilities.isdisjoint(("graphics", "display")):
        return
    # A slice gets none, since they would reach its whole parent.
    for bus_id in (card.bus_id for card in cards if card.bus_id and not card.mig):
        for name in _drm_names(dev, bus_id):
            with suppress(OSError):
                found = (source := dev / "dri" / name).stat()
                if stat.S_ISCHR(found.st_mode):
                    major, minor = os.major(found.st_rdev), os.minor(found.st_rdev)
                    yield Node(
                        path=f"/dev/dri/{name}", major=major, minor=minor, source=str(source)
                    )


def _drm_names(dev: Path, bus_id: str) -> list[str]:
    names = set()
    with suppress(OSError):
        names.update(os.listdir(f"/sys/bus/pci/devices/{bus_id}/drm"))
    for kind in () if names else ("card", "render"):
        with suppress(OSError):
            names.add((dev / f"dri/by-path/pci-{bus_id}-{kind}").readlink().name)
    return sorted(name for name in names if name.startswith(("card", "renderD")))
