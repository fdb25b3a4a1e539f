"""A container's read-only /sys/fs/cgroup, where the JVM, Go and others look for their limits."""

from collections.abc import Mapping

from asynccontainer.linux.cgroups import Hierarchy
from asynccontainer.runtime.plan import Mount

MOUNT_POINT = "/sys/fs/cgroup"


def build_view(directories: Mapping[Hierarchy, str]) -> tuple[list[Mount], dict[str, str]]:
    """The mounts and links that show these cgroups in the layout of a host of their kind."""
    if all(hierarchy.version == 2 for hierarchy in directories):
        return [_bind(directory, MOUNT_POINT) for directory in directories.values()], {}
    mounts = [
        Mount(
            target=MOUNT_POINT,
            type="tmpfs",
            options={"mode": "755"},
            read_only=True,
            flags=("nosuid", "nodev", "noexec"),
        )
    ]
    links: dict[str, str] = {}
    for hierarchy, directory in directories.items():
        names = sorted(hierarchy.controllers) if hierarchy.version == 1 else ["unified"]
        joined = ",".join(names)
        mounts.append(_bind(directory, f"{MOUNT_POINT}/{joined}"))
        links |= {f"{MOUNT_POINT}/{name}": joined for name in names if name != joined}
    return mounts, links


def _bind(source: str, target: str) -> Mount:
    return Mount(source=source, target=target, read_only=True, flags=("nosuid", "nodev", "noexec"))
