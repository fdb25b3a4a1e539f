"""This process's room under its limit on open files."""

import errno
import os
import resource
from contextlib import suppress


def open_files_limit() -> int:
    """The soft limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def make_room(wanted: int) -> bool:
    """Whether `wanted` more files can be opened. The soft limit is raised only if need be."""
    if _free_descriptors() < wanted:
        allow_most_open_files()
        return _free_descriptors() >= wanted
    return True


def _free_descriptors() -> int:
    try:
        # Since Linux 6.2 the directory's size is the count. Before that it is 0.
        used = os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        return 0
    return open_files_limit() - used


def allow_most_open_files() -> None:
    """The usual soft limit is only 1024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
