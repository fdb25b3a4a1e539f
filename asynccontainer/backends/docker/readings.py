"""What Docker offers, and what its containers use."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asynccontainer.backends.docker.client import DockerClient
from asynccontainer.errors import Error
from asynccontainer.isolators.cgroups import controls
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.linux import netns
from asynccontainer.settings import Settings

_TOP = "/sys/fs/cgroup"
_STATISTICS = {
    "cpu_seconds": ("cpuacct", controls.cpu_seconds),
    "memory": ("memory", controls.memory_in_use),
    "memory_peak": ("memory", controls.memory_peak),
    "pids": ("devices", controls.task_count),
}


async def offer(settings: Settings, gpus: list[str]) -> dict[str, Any]:
    """Docker's share of the engine's resources. `message` says why something is missing."""
    try:
        info = await DockerClient.find(settings).info()
    except Error as error:
        return {"cpus": 0, "memory": 0, "gpus": [], "message": " ".join(str(error).split("\n"))}
    message = None
    has_runtime = "nvidia" in (info.get("Runtimes") or ())
    if gpus and not has_runtime and not shutil.which("nvidia-container-runtime-hook"):
        gpus, message = [], "for GPUs, install nvidia-container-toolkit and restart Docker"
    return {
        "cpus": settings.cpus or float(info.get("NCPU", 0)),
        "memory": settings.memory or info.get("MemTotal", 0),
        "gpus": gpus,
        "message": message,
    }


def cgroups_of(pid: int, docker_id: str) -> dict[str, Cgroup]:
    """A container's cgroups, by controller. The id in the path proves that the pid is local."""
    found: dict[str, Cgroup] = {}
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            if docker_id in path and names:
                found |= dict.fromkeys(names.split(","), Cgroup(1, f"{_TOP}/{names}{path}"))
            elif docker_id in path and Path(_TOP, "cgroup.controllers").exists():
                found |= dict.fromkeys(("cpuacct", "memory", "devices"), Cgroup(2, _TOP + path))
    return found


def usage(pid: int, cgroups: Mapping[str, Cgroup], has_own_link: bool) -> dict[str, Any]:
    """A running container's statistics, by the names of `Usage`."""
    values: dict[str, Any] = {}
    for key, (controller, measure) in _STATISTICS.items():
        with suppress(OSError, KeyError):
            values[key] = measure(cgroups[controller])
    if values and has_own_link:
        with suppress(OSError):
            values |= netns.read_traffic(Path(f"/proc/{pid}", netns.COUNTERS).read_bytes())
    return values
