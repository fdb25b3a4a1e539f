"""Steering the kernel's OOM killer to the member who uses the most of the members' pool.

By itself the kernel kills the largest process, which may be the modest job of one member beside
the many processes, or the full /dev/shm, of another.
"""

import os
from contextlib import ExitStack, suppress

import anyio
import anyio.to_thread

from asynccontainer.isolators.cgroups import controls, events
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.linux import cgroups

# An oom_score_adj that outweighs any size. Programs give themselves 1000, so 999 is ours.
_MARK = 999
# Bytes a second. A pool full of file cache reports pressure all the time, so each check is followed
# by a pause that is too short for anyone to fill what is left.
_FASTEST_GROWTH = 16 << 30
_SHORTEST_PAUSE = 0.01
_FILES_AT_ONCE = 64


async def steer(pool: Cgroup) -> None:
    """Keep the mark on the largest member while the pool fills. It wakes only under pressure."""
    if (size := controls.memory_cap(pool)) is None:
        return
    marked: Cgroup | None = None
    with events.memory_pressure(pool.version, pool.directory, size) as pressure:
        while True:
            marked, room = await anyio.to_thread.run_sync(_mark_largest, pool, size, marked)
            await anyio.sleep(max(room / _FASTEST_GROWTH, _SHORTEST_PAUSE))
            await pressure()


def _mark_largest(pool: Cgroup, size: int, marked: Cgroup | None) -> tuple[Cgroup | None, int]:
    """Give the member that has the mark now, and the bytes that are left."""
    room = size - controls.memory_held(pool)
    if room > size // 2:
        return marked, room
    members = [pool._replace(directory=directory) for directory in cgroups.children(pool.directory)]
    held = {
        each: controls.memory_held(each) for each in members if cgroups.children(each.directory)
    }
    if len(held) < 2:
        return marked, room
    largest = max(held, key=held.__getitem__)
    _adjust(largest, is_marked=True)  # Each time, since it may have new containers.
    if largest != marked:
        for other in held.keys() - {largest}:
            _adjust(other, is_marked=False)
    return largest, room


def _adjust(member: Cgroup, *, is_marked: bool) -> None:
    containers = cgroups.children(member.directory)
    # On v1, execs have a cgroup beneath their container's.
    for container in [*containers, *(each for one in containers for each in cgroups.children(one))]:
        with suppress(OSError):  # It has been removed.
            pids = list(cgroups.members(container))
            for start in range(0, len(pids), _FILES_AT_ONCE):
                _adjust_processes(container, pids[start : start + _FILES_AT_ONCE], is_marked)


def _adjust_processes(container: str, pids: list[int], is_marked: bool) -> None:
    with ExitStack() as stack:
        files = {}
        for pid in pids:
            with suppress(OSError):  # It has ended.
                file = os.open(f"/proc/{pid}/oom_score_adj", os.O_RDWR)
                stack.callback(os.close, file)
                score = int(os.read(file, 16))
                if score < _MARK if is_marked else score == _MARK:
                    files[pid] = file
        # Listed again after the open, so that a reused pid cannot bring in another process.
        for pid in files and files.keys() & cgroups.members(container):
            with suppress(OSError):
                os.write(files[pid], b"%d" % (_MARK if is_marked else 0))
