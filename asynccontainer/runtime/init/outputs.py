"""Making /proc/1/fd/1 and /proc/1/fd/2 lead to the log, while init stays closed.

Whoever may open a process's descriptors may also trace it, and init is the host's Python. So init
is never opened. A directory is mounted over /proc/1/fd instead, and the container's output and
error are named pipes in it, or links to its terminal.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from asynccontainer.linux import mounts
from asynccontainer.linux.paths import open_in_root

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

NUMBERS = (1, 2)
_FIRST_TERMINAL = "/dev/pts/0"


def are_named_pipes(plan: LaunchPlan) -> bool:
    """Whether init makes the pipes for output and error, and not the supervisor."""
    return not (plan.is_pid_1 or plan.terminal)


def open_outputs(plan: LaunchPlan, uid: int) -> list[int]:
    """Cover /proc/1/fd. Gives the read ends of the named pipes, if those are now our 1 and 2."""
    if plan.is_pid_1:
        return []
    options = {"mode": "555", "size": "4k", "nr_inodes": "8"}
    directory = mounts.new_mount("tmpfs", options, ["nosuid", "nodev", "noexec"])
    ends = []
    if are_named_pipes(plan):
        ends = [_open_pipe(directory, number) for number in NUMBERS]
    elif _has_own(plan, "devpts"):
        for number in (0, *NUMBERS):
            os.symlink(_FIRST_TERMINAL, str(number), dir_fd=directory)
    # A privileged root may open init as it is, and with a covered /proc it could not mount a new
    # one in a user namespace.
    if _has_own(plan, "proc") and not (plan.is_privileged and uid == 0):
        with suppress(FileNotFoundError):  # The kernel refuses the mount. The pipes still work.
            mounts.attach(directory, open_in_root(os.open("/", os.O_PATH), "/proc/1/fd"))
    return ends


def _has_own(plan: LaunchPlan, file_system: str) -> bool:
    return any(mount.type == file_system for mount in plan.mounts)


def _open_pipe(directory: int, number: int) -> int:
    name = str(number)
    os.mkfifo(name, 0o600, dir_fd=directory)
    read_end = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory)
    os.dup2(os.open(name, os.O_WRONLY, dir_fd=directory), number)
    return read_end
