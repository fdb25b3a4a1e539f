"""Making /proc/1/fd/1 and /proc/1/fd/2 lead to the log, while init stays closed.

Whoever may open a process's descriptors may also trace it, and init is the host's Python. So init
is never opened. A directory is mounted over /proc/1/fd instead, and the container's output and
error are named pipes in it, or links to its terminal. Likewise, a file with the command's
environment is mounted over /proc/1/environ, where scripts for cron and sshd look for it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from asynccontainer.linux import mounts
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.paths import open_in_root
from asynccontainer.runtime.init.accounts import ContainerUser
from asynccontainer.runtime.init.command import environment

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

NUMBERS = (1, 2)
_FIRST_TERMINAL = "/dev/pts/0"


def are_named_pipes(plan: LaunchPlan) -> bool:
    """Whether init makes the pipes for output and error, and not the supervisor."""
    return not (plan.is_pid_1 or plan.terminal)


def open_outputs(plan: LaunchPlan, account: ContainerUser) -> list[int]:
    """Cover /proc/1/fd. Gives the read ends of the named pipes, if those are now our 1 and 2."""
    if plan.is_pid_1:
        return []
    variables = environment(plan, account.home).items()
    environ = os.fsencode("".join(f"{name}={value}\0" for name, value in variables))
    options = {"mode": "555", "size": str(len(environ)), "nr_inodes": "8"}
    directory = mounts.new_mount("tmpfs", options, ["nosuid", "nodev", "noexec"])
    ends = []
    if are_named_pipes(plan):
        ends = [_open_pipe(directory, number) for number in NUMBERS]
    elif _has_own(plan, "devpts"):
        for number in (0, *NUMBERS):
            os.symlink(_FIRST_TERMINAL, str(number), dir_fd=directory)
    # A privileged root may open init as it is, and with a covered /proc it could not mount a new
    # one in a user namespace.
    if _has_own(plan, "proc") and not (plan.is_privileged and account.uid == 0):
        root = os.open("/", os.O_PATH)
        with suppress(FileNotFoundError):  # The kernel refuses the mount. The pipes still work.
            mounts.attach(directory, open_in_root(root, "/proc/1/fd"))
            # With a single id, our files become the user's when we do.
            owner = account.uid if own_ids().has_user(account.uid) and not plan.single_id else -1
            _cover_file(open_in_root(root, "/proc/1/environ"), environ, owner, directory)
    return ends


def _cover_file(target: int, content: bytes, owner: int, directory: int) -> None:
    """Mount a read-only file of the owner's over the target. It keeps no name in `directory`."""
    file = os.open("environ", os.O_WRONLY | os.O_CREAT, 0o400, dir_fd=directory)
    os.write(file, content)
    os.fchown(file, owner, -1)
    os.close(file)
    try:
        tree = mounts.clone_mount("environ", directory)
        mounts.restrict(tree, ["ro"], recursive=False)
        mounts.attach(tree, target)
    finally:
        os.unlink("environ", dir_fd=directory)


def _has_own(plan: LaunchPlan, file_system: str) -> bool:
    return any(mount.type == file_system for mount in plan.mounts)


def _open_pipe(directory: int, number: int) -> int:
    name = str(number)
    os.mkfifo(name, 0o600, dir_fd=directory)
    read_end = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory)
    os.dup2(os.open(name, os.O_WRONLY, dir_fd=directory), number)
    return read_end
