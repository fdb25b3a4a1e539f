"""Whether this host can enforce `resources.disk`."""

import os
import shutil
from pathlib import Path

from asynccontainer.errors import Error
from asynccontainer.images.disk import check_could_fit
from asynccontainer.linux import loop
from asynccontainer.linux.credentials import own_ids

# Not the PATH of whoever happened to start the agent.
_PROGRAM_DIRECTORIES = "/usr/local/sbin:/usr/sbin:/sbin:/usr/local/bin:/usr/bin:/bin"


def check_can_cap(size: int, state_dir: Path) -> None:
    """Refuse a cap that the kernel could not enforce here, with the reason."""
    if os.geteuid() or not own_ids().are_the_hosts:
        raise _refusal(
            "it needs a file system of its own, which only root may mount",
            "Leave the cap out, or use root's shared agent.",
        )
    try:
        os.close(os.open(loop.CONTROL, os.O_RDWR))
    except OSError as error:
        raise _refusal(
            f"it needs loop devices, and {loop.CONTROL} gives: {error.strerror}",
            "Have root run `modprobe loop`, or leave the cap out.",
        ) from None
    find_mkfs()
    check_could_fit(state_dir, size, "resources.disk")


def find_mkfs() -> str:
    """The path of mkfs.ext4, or a refusal."""
    if program := shutil.which("mkfs.ext4", path=_PROGRAM_DIRECTORIES):
        return program
    raise _refusal("mkfs.ext4 is missing", "Have root install e2fsprogs, or leave the cap out.")


def _refusal(cause: str, remedy: str) -> Error:
    return Error(f"cannot enforce resources.disk: {cause}\n{remedy}")
