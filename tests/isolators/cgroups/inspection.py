"""Looking at cgroups from the host."""

import os
from pathlib import Path

import anyio

from asynccontainer.linux.cgroups import find_hierarchies, parse_hierarchies
from asynccontainer.linux.descriptors import pidfd_open

IS_V2 = not any("devices" in each.controllers for each in find_hierarchies())
MIB = 1 << 20


def touch(mebibytes):
    """A shell command that holds that much memory."""
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 status=none"


async def let_finish(pid, gate):
    """Write to the FIFO that a container reads, and wait until its pid 1 has ended."""
    pidfd = pidfd_open(pid)
    try:
        gate.write_text("\n")
        await anyio.wait_readable(pidfd)
    finally:
        os.close(pidfd)


def cgroup_of(pid, controller):
    hierarchies = parse_hierarchies(
        Path("/proc/self/mountinfo").read_text(), Path(f"/proc/{pid}/cgroup").read_text()
    )
    (directory,) = (
        each.own
        for each in hierarchies
        if (each.version == 2 if IS_V2 else controller in each.controllers)
    )
    return Path(directory)


def cgroups_of(pid):
    return {cgroup_of(pid, name) for name in ("cpu", "cpuacct", "devices", "memory", "pids")}
