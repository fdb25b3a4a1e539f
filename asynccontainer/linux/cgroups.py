"""Where this process sees the cgroup hierarchies, and their control files."""

import errno
import os
import re
from typing import NamedTuple

from asynccontainer.linux.descriptors import held


class Hierarchy(NamedTuple):
    """One mounted tree of cgroups. `own` is the directory of this process's cgroup, if it shows."""

    version: int
    controllers: frozenset[str]
    top: str
    own: str | None


def can_filter_devices() -> bool:
    """Whether this process is the host's root, who alone can filter a cgroup's devices."""
    if os.geteuid() != 0:
        return False
    try:
        return read("/proc/self", "uid_map").split() == ["0", "0", "4294967295"]
    except FileNotFoundError:  # A kernel without user namespaces.
        return True


def find_hierarchies(pid: int | str = "self") -> list[Hierarchy]:
    """The mounted hierarchies, each with the cgroup of that process."""
    return parse_hierarchies(read("/proc/self", "mountinfo"), read(f"/proc/{pid}", "cgroup"))


def parse_hierarchies(mountinfo: str, membership: str) -> list[Hierarchy]:
    """The hierarchies in /proc/PID/mountinfo and /proc/PID/cgroup. v2 lists no controllers."""
    mounts = {}
    for line in mountinfo.splitlines():
        if " - cgroup" in line:
            before, _, after = line.partition(" - ")
            root, top = map(_unescape, before.split(" ")[3:5])
            kind, _, options = after.split(" ")
            mounts[top] = kind, set(options.split(",")), root  # A later mount hides an earlier.
    found = []
    for line in membership.splitlines():
        _, names, path = line.split(":", 2)
        controllers = frozenset(filter(None, names.split(",")))
        views = [
            Hierarchy(1 if names else 2, controllers, top, _locate(path, root, top))
            for top, (kind, options, root) in mounts.items()
            if kind == ("cgroup" if names else "cgroup2") and controllers <= options
        ]
        if views:
            found.append(min(views, key=lambda view: view.own is None))
    return found


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _locate(path: str, root: str, top: str) -> str | None:
    """Inside a container, the mount at `top` often shows only the subtree at `root`."""
    root = root.rstrip("/")
    rest = path.removeprefix(root)
    if not f"{path}/".startswith(f"{root}/") or ".." in rest.split("/"):
        return None
    return top + rest.rstrip("/")


def read(directory: str, name: str) -> str:
    """The text of a control file."""
    with open(f"{directory}/{name}", "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def counters(text: str) -> dict[str, int]:
    """The values of a file with a name and a number on each line."""
    return {name: int(value) for name, value in map(str.split, text.splitlines())}


def write(directory: str, name: str, *values: object) -> None:
    """Write to a control file, a value at a time: the kernel takes one command from each."""
    path = f"{directory}/{name}"
    with held(os.open(path, os.O_WRONLY)) as file:
        for value in values:
            try:
                os.write(file, str(value).encode())
            except OSError as error:
                raise OSError(error.errno, f"write '{value}': {error.strerror}", path) from None


def thaw(directory: str) -> None:
    """Let a cgroup's processes go on, if it exists and has a freezer of either version."""
    for name, value in (("freezer.state", "THAWED"), ("cgroup.freeze", 0)):
        try:
            write(directory, name, value)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise


def members(directory: str) -> set[int]:
    """The pids in a cgroup; 0 stands for those outside this pid namespace."""
    return set(map(int, read(directory, "cgroup.procs").split()))


def children(directory: str) -> list[str]:
    """The directories of the cgroups right below this one."""
    try:
        with os.scandir(directory) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []


def is_busy_or_gone(error: OSError) -> bool:
    """Whether a call failed because its cgroup is in use, or somebody has removed it."""
    if isinstance(error, FileNotFoundError):
        # A missing file in a cgroup that exists is one that this kernel will never have.
        return not os.path.isdir(os.path.dirname(error.filename or ""))
    return error.errno in (errno.EBUSY, errno.ENODEV)
