"""External processes: those that compute on a GPU outside any container."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asynccontainer.linux.process import stat_fields

# Servers that do not count, as /proc/PID/comm names them. Some compositors keep a compute context.
# An MPS server only works for its clients, which count by themselves.
_SERVERS = frozenset(
    {
        *("X", "Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "mutter", "cosmic-comp"),
        *("kwin_wayland", "kwin_x11", "sway", "Hyprland", "weston", "nvidia-cuda-mps"),
    }
)
_CONTAINER_CGROUP = re.compile(rb"/asynccontainer-\w+-[0-9a-f]{12}(/|$)", re.MULTILINE)
_SUPERVISOR = "ac-supervisor"
_MOST_ANCESTORS = 64


def name_if_external(pid: int) -> str | None:
    """The process's name if it is external: empty if it is out of sight, in another namespace."""
    try:
        name = _name(pid)
        if name in _SERVERS or _CONTAINER_CGROUP.search(Path(f"/proc/{pid}/cgroup").read_bytes()):
            return None
    except OSError:
        return ""
    with suppress(OSError):  # Without root, a container may have no cgroup.
        if _SUPERVISOR in map(_name, lineage(pid)):
            return None
    return name


def lineage(pid: int) -> Iterator[int]:
    """The pid and those of its ancestors, as far as they can be seen."""
    with suppress(OSError):
        for _ in range(_MOST_ANCESTORS):
            yield pid
            pid = int(stat_fields(pid)[1])


def _name(pid: int) -> str:
    name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n").decode(errors="replace")
    return "".join(letter if letter.isprintable() else "?" for letter in name)
