"""Making v2 controllers available beneath a cgroup.

A cgroup other than the root can hold processes or pass controllers to its children, never both.
"""

import os
from collections.abc import Set
from contextlib import suppress
from itertools import pairwise

import anyio

from asynccontainer.errors import HostError
from asynccontainer.isolators.cgroups.removal import remove_if_empty
from asynccontainer.linux import cgroups
from asynccontainer.linux.process import stat_fields
from asynccontainer.settings import batch

# The child cgroup into which engines move while their own cgroup passes controllers on.
LEAF = "asynccontainer-engine"

_SUBTREE = "cgroup.subtree_control"
# Our helpers may fork while they are being moved.
_MOVE_ROUNDS = 20
# A helper looks like an external process until its exec, and a program such as nft until it ends.
_SETTLE_SECONDS, _POLL_SECONDS = 1, 0.01
# What a helper's command line has once it has named itself, and before.
_HELPER_TITLE, _HELPER_IMPORT = "asynccontainer: ", "; from asynccontainer."
# An MPS daemon and its servers are NVIDIA's programs. The kernel cuts both names to this.
_MPS_NAME = "nvidia-cuda-mps\n"


def lineage(top: str, directory: str) -> list[str]:
    """The directories from `top` down to `directory`, both included."""
    parts = directory.removeprefix(top).split("/")[1:]
    return ["/".join([top, *parts[:depth]]) for depth in range(len(parts) + 1)]


def inherit_cpusets_v1(top: str, directory: str) -> None:
    """Give new v1 cpusets their parents' CPUs and nodes, without which they take no process."""
    for above, each in pairwise(lineage(top, directory)):
        for name in ("cpuset.cpus", "cpuset.mems"):
            if not cgroups.read(each, name).strip():
                cgroups.write(each, name, cgroups.read(above, name).strip())


async def check(top: str, parent: str, controllers: Set[str]) -> None:
    """Refuse if `enable` would have to move a process that is not ours."""
    for directory, _ in _gaps(top, parent, controllers):
        await _require_only_ours(top, directory)


async def enable(top: str, parent: str, controllers: Set[str]) -> None:
    """Pass the controllers down to the children of `parent`, stepping aside where we must."""
    await check(top, parent, controllers)
    for directory, missing in _gaps(top, parent, controllers):
        # The kernel would take cpu or pids in an occupied cgroup, and then let none into a child.
        for _ in range(_MOVE_ROUNDS):
            await _require_only_ours(top, directory)
            if _occupants(directory):
                os.makedirs(f"{directory}/{LEAF}", exist_ok=True)
                _move_ours(directory, f"{directory}/{LEAF}")
            if not _occupants(directory):
                break
        else:
            raise _shared(top, directory)
        _pass_on(directory, missing)


def enable_if_unoccupied(top: str, parent: str, controllers: Set[str]) -> None:
    """Like `enable`, but it moves no process. It suits controllers that only count."""
    gaps = _gaps(top, parent, controllers)
    if not any(_occupants(directory) for directory, _ in gaps):
        with suppress(OSError):
            for directory, missing in gaps:
                _pass_on(directory, missing)


def step_back(directory: str) -> None:
    """Undo stepping aside, once nothing else beneath `directory` needs its controllers."""
    leaf = f"{directory}/{LEAF}"
    if cgroups.children(directory) == [leaf] and all(map(_is_ours, cgroups.members(leaf))):
        if enabled := cgroups.read(directory, _SUBTREE).split():
            cgroups.write(directory, _SUBTREE, " ".join(f"-{name}" for name in enabled))
        _move_ours(leaf, directory)
        remove_if_empty(leaf)


def _gaps(top: str, parent: str, controllers: Set[str]) -> list[tuple[str, list[str]]]:
    """The existing cgroups that do not yet pass on all the controllers, outermost first."""
    gaps = []
    for directory in reversed(lineage(top, parent)):
        with suppress(FileNotFoundError):
            missing = sorted(controllers - set(cgroups.read(directory, _SUBTREE).split()))
            if not missing:
                break
            gaps.append((directory, missing))
    return gaps[::-1]


def _occupants(directory: str) -> set[int]:
    is_root = not os.path.exists(f"{directory}/cgroup.type")
    return set() if is_root else cgroups.members(directory)


def _pass_on(directory: str, controllers: list[str]) -> None:
    cgroups.write(directory, _SUBTREE, " ".join(f"+{name}" for name in controllers))


async def _require_only_ours(top: str, directory: str) -> None:
    deadline = anyio.current_time() + _SETTLE_SECONDS
    while external := [pid for pid in _occupants(directory) if not _is_ours(pid)]:
        if anyio.current_time() > deadline or not all(map(_descends_from_us, external)):
            raise _shared(top, directory)
        await anyio.sleep(_POLL_SECONDS)  # An exec gives no event.


def _is_ours(pid: int) -> bool:
    """Whether it is this process or one of its helpers, and not an embedding program's child."""
    if pid in (0, os.getpid()):
        return pid != 0
    with suppress(FileNotFoundError, ProcessLookupError):
        words = cgroups.read(f"/proc/{pid}", "cmdline")
        # It is empty while a process exits.
        if words and not _is_helper(pid, words):
            return False
    return _descends_from_us(pid)


def _descends_from_us(pid: int) -> bool:
    """Whether it is our descendant, or has ended and so is in nobody's way."""
    try:
        while pid > 1 and pid != os.getpid():
            pid = int(stat_fields(pid)[1])
    except (FileNotFoundError, ProcessLookupError):
        return not os.path.exists(f"/proc/{pid}")
    return pid == os.getpid()


def _is_helper(pid: int, words: str) -> bool:
    if words.startswith(_HELPER_TITLE) or _HELPER_IMPORT in words:
        return True
    return cgroups.read(f"/proc/{pid}", "comm") == _MPS_NAME


def _move_ours(source: str, target: str) -> None:
    for _ in range(_MOVE_ROUNDS):
        pids = list(filter(_is_ours, cgroups.members(source)))
        if not pids:
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                cgroups.write(target, "cgroup.procs", pid)


def _shared(top: str, directory: str) -> HostError:
    remedy = "Give --cgroup-parent a cgroup without processes, such as /asynccontainer."
    if step := batch.current_step():
        remedy = step.limit_remedy
    elif _occupants(top):  # The top of a container's own tree, with nothing beside it to use.
        remedy = (
            f"Move them aside with `mkdir -p {top}/init && xargs -n1 <{top}/cgroup.procs "
            f">{top}/init/cgroup.procs`, then give --cgroup-parent /asynccontainer."
        )
    return HostError(
        f"cannot enforce limits beneath the cgroup {directory}, which holds other processes\n"
        + remedy
    )
