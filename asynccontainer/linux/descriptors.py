"""Calls that `os` and `signal` lack in a Python built for old systems, as conda's is."""

import errno
import os

from asynccontainer.linux.libc import syscall

_MFD_CLOEXEC = 0x1
_FALLOC_FL_KEEP_SIZE = 0x1


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", pidfd, number)


def memfd_create(name: str) -> int:
    return syscall("memfd_create", name, _MFD_CLOEXEC)


def preallocate(file: int, offset: int, length: int) -> None:
    """Take room on the disk without changing the file's size, if the file system can do that.

    It raises only for a lack of room. Truncating the file gives back what was not used.
    """
    try:
        syscall("fallocate", file, _FALLOC_FL_KEEP_SIZE, offset, length)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, os.strerror(error.errno)) from None


def signalfd(number: int) -> int:
    """Readable while the signal, which must be blocked, is pending."""
    mask = (1 << number - 1).to_bytes(8, "little")
    return syscall("signalfd4", -1, mask, len(mask), os.O_CLOEXEC | os.O_NONBLOCK)
