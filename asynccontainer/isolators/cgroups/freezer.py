"""The cgroup freezer.

Every v2 cgroup has one. On v1 it is a hierarchy of its own, which a container's processes enter
only at their first pause, so that no launch pays for it.
"""

import os
from contextlib import suppress

import anyio

from asynccontainer.errors import Error
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.isolators.cgroups.events import until_counter
from asynccontainer.linux import cgroups

_PATIENCE_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


async def freeze(freezer: Cgroup, whole: Cgroup) -> None:
    """Freeze every process of the cgroup `whole`, and return once all stand still."""
    with anyio.move_on_after(_PATIENCE_SECONDS):
        if freezer.version == 2:
            cgroups.write(freezer.directory, "cgroup.freeze", 1)
            await until_counter(freezer.directory, "cgroup.events", "frozen", is_zero=False)
        else:
            await _freeze_v1(freezer.directory, whole.directory)
        return
    raise Error(
        f"the container's processes did not freeze in {_PATIENCE_SECONDS} s\n"
        "Check whether a file system or a device that it uses has stopped answering."
    )


async def _freeze_v1(freezer: str, whole: str) -> None:
    pause = _FIRST_PAUSE
    while True:
        # Only a write makes the kernel try again with a process that was in a system call.
        cgroups.write(freezer, "freezer.state", "FROZEN")
        is_frozen = cgroups.read(freezer, "freezer.state").strip() == "FROZEN"
        outside = cgroups.members(whole) - cgroups.members(freezer) - {0}
        if is_frozen and not outside:
            return
        for pid in outside:
            with suppress(ProcessLookupError):
                cgroups.write(freezer, "cgroup.procs", pid)
        # A pid may have gone to an external process between the listing and the move.
        for pid in (outside & cgroups.members(freezer)) - cgroups.members(whole):
            with suppress(ProcessLookupError):
                cgroups.write(os.path.dirname(freezer), "cgroup.procs", pid)
        await anyio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
