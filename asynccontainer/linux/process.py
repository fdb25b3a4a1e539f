"""Naming a process so that a reused pid or a reboot cannot be mistaken for it."""

import errno
import os
import select
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from asynccontainer.linux.descriptors import held, pidfd_open, pidfd_send_signal


class Identity(NamedTuple):
    """A process, named by its boot, pid and start time."""

    boot: str
    pid: int
    start_ticks: int


@cache
def boot_id() -> str:
    """The kernel's random id of this boot."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat, where field N of proc(5) has the index N - 3."""
    with held(os.open(f"/proc/{pid}/stat", os.O_RDONLY)) as file:
        return os.read(file, 4096).rpartition(b")")[2].split()


def pid_namespace(pid: int) -> str | None:
    """What names the process's pid namespace, unless it has ended or is hidden from this user."""
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return None


def identify(pid: int) -> Identity:
    """The identity of the process that has this pid now. ProcessLookupError if there is none."""
    try:
        return Identity(boot_id(), pid, int(stat_fields(pid)[19]))
    except FileNotFoundError:
        raise ProcessLookupError(f"no process has pid {pid}") from None


def open_process(identity: Identity, *, may_be_hidden: bool = False) -> int | None:
    """A pidfd of that very process, readable once it has ended; None if it already has.

    Another user's process `may_be_hidden` in /proc, and then its pid must do.
    """
    if identity.boot != boot_id():
        return None
    try:
        pidfd = pidfd_open(identity.pid)
    except OSError as error:
        if isinstance(error, ProcessLookupError | FileNotFoundError) or error.errno == errno.EINVAL:
            return None  # ENOENT and EINVAL: the number now belongs to a thread.
        raise
    # Checked after the open, so that the descriptor cannot be of a successor.
    is_same = False
    try:
        is_same = identify(identity.pid) == identity and not has_ended(pidfd)
    except (ProcessLookupError, PermissionError) as error:
        if isinstance(error, PermissionError) and not may_be_hidden:
            raise
        is_same = may_be_hidden and not has_ended(pidfd)
    finally:
        if not is_same:
            os.close(pidfd)
    return pidfd if is_same else None


def open_eldest_child(pid: int) -> tuple[int, int] | None:
    """The pid and a pidfd of the process's first child, if it has one."""

    def eldest() -> int:
        with open(f"/proc/{pid}/task/{pid}/children", "rb", buffering=0) as file:
            return int(file.read(16).partition(b" ")[0])

    with suppress(OSError, ValueError):
        pidfd = pidfd_open(child := eldest())
        with suppress(OSError, ValueError):
            if eldest() == child:  # Or the pid may have been reused by now.
                return child, pidfd
        os.close(pidfd)
    return None


def has_ended(pidfd: int) -> bool:
    """Whether the process of a pidfd has ended."""
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(0))


def is_alive(identity: Identity) -> bool:
    """Whether that very process is running."""
    pidfd = open_process(identity)
    if pidfd is not None:
        os.close(pidfd)
    return pidfd is not None


def send_signal(pidfd: int, number: int) -> None:
    """Signal the process, unless it has ended."""
    with suppress(ProcessLookupError):
        pidfd_send_signal(pidfd, number)


def signal_process(identity: Identity, number: int) -> None:
    """Signal that very process, if it is alive."""
    if (pidfd := open_process(identity)) is not None:
        send_signal(pidfd, number)
        os.close(pidfd)
