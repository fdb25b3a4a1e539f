"""Which of the processes that compute on a GPU the pool knows nothing of."""

import re
from contextlib import suppress
from pathlib import Path

from asynccontainer.linux.process import stat_fields

# As /proc/PID/comm has them, cut to 15 bytes. Some compositors keep a compute context. An MPS
# server only works for its clients, which count by themselves.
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
    """The name is empty for a process that is out of sight, as in another pid namespace."""
    try:
        name = _name(pid)
        if name in _SERVERS or _CONTAINER_CGROUP.search(Path(f"/proc/{pid}/cgroup").read_bytes()):
            return None
    except OSError:
        return ""
    return None if _is_supervised(pid) else name


def _is_supervised(pid: int) -> bool:
    """Without root, a container may have no cgroup."""
    with suppress(OSError):
        for _ in range(_MOST_ANCESTORS):
            pid = int(stat_fields(pid)[1])
            if _name(pid) == _SUPERVISOR:
                return True
    return False


def _name(pid: int) -> str:
    name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n").decode(errors="replace")
    return "".join(letter if letter.isprintable() else "?" for letter in name)
