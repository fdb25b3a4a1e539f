"""Emptying and removing a cgroup."""

import errno
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import anyio

from asynccontainer.isolators.cgroups.events import until_counter
from asynccontainer.linux import cgroups
from asynccontainer.linux.descriptors import pidfd_open
from asynccontainer.linux.process import send_signal

_PIDFDS_AT_ONCE = 128
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.5


@contextmanager
def unless_gone() -> Iterator[None]:
    """Ignore that a cgroup has been removed, or lacks a file on this kernel or under its parent."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def remove_if_empty(directory: str) -> bool:
    """Remove the cgroup unless it is in use, and say whether it is gone."""
    try:
        os.rmdir(directory)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.ENOTEMPTY):
            return False
        if os.path.exists(directory):
            raise
    return True


async def destroy(directories: Iterable[str]) -> None:
    """Kill all that is in and beneath these cgroups, wait until it has gone, and remove them."""
    directories = list(directories)
    for directory in directories:
        pause = 0.0
        while not remove_if_empty(directory):
            for each in directories:  # A process that v1 has frozen does not die.
                cgroups.thaw(each)
            # No event tells when the kernel lets go of a process that has already left the list.
            await anyio.sleep(pause)
            pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            with unless_gone():
                await _empty(directory)


async def _empty(directory: str) -> None:
    tree = [directory]
    for each in tree:
        tree.extend(cgroups.children(each))
    if os.path.exists(f"{directory}/cgroup.kill"):
        cgroups.write(directory, "cgroup.kill", 1)
        await until_counter(directory, "cgroup.events", "populated", is_zero=True)
    else:
        for each in tree:
            await _kill_members(each)
    for each in reversed(tree[1:]):
        remove_if_empty(each)


async def _kill_members(directory: str) -> None:
    while pids := sorted(cgroups.members(directory) - {0}):
        # All are killed before any is awaited, since a pid 1 ends only after the others.
        rest = iter(pids)
        while batch := list(islice(rest, _PIDFDS_AT_ONCE)):
            with ExitStack() as stack:
                for pidfd in _open_members(directory, batch, stack):
                    send_signal(pidfd, signal.SIGKILL)
        with ExitStack() as stack:
            for pidfd in _open_members(directory, pids[-1:], stack):
                send_signal(pidfd, signal.SIGKILL)
                await anyio.wait_readable(pidfd)
        await anyio.lowlevel.checkpoint()


def _open_members(directory: str, pids: list[int], stack: ExitStack) -> list[int]:
    pidfds = {}
    for pid in pids:
        with suppress(ProcessLookupError):
            pidfds[pid] = pidfd_open(pid)
            stack.callback(os.close, pidfds[pid])
    # Listed again after the open, so that a reused pid cannot bring in an external process.
    return [pidfds[pid] for pid in cgroups.members(directory) & pidfds.keys()]
