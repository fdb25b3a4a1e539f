"""Becomes NVIDIA's MPS control program, with the /dev/shm that its clients have.

It runs in a bare interpreter, so it may import only `linux`.
"""

import os
import shutil
import sys
from contextlib import suppress

from asynccontainer.linux import mounts, namespaces

SHM = "/dev/shm"
PIPES = f"{SHM}/.nvidia-mps"


def main(shared: str, program: str, *arguments: str) -> None:
    """Execute `program` with `shared` as its /dev/shm. With arguments, it is the daemon."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.chdir("/")
    is_daemon = bool(arguments)
    # An engine that dies before it has recorded us leaves no daemon behind.
    if is_daemon and not os.read(0, 1):
        return
    try:
        _enter(shared)
        if is_daemon:
            _renew_pipes()
        os.execv(program, [program, *arguments])
    except OSError as error:
        sys.exit(str(error))


def _enter(shared: str) -> None:
    if os.geteuid():
        own = os.open("/proc/self", os.O_PATH)
        namespaces.enter_single_id(os.geteuid(), os.getegid(), own)
    namespaces.unshare(["mount"])
    mounts.make_all_private()
    mount = mounts.clone_mount(shared)
    # Containers write there, and a link of theirs must not lead the daemon to the host's files.
    mounts.restrict(mount, ("nosuid", "nodev", "noexec", "nosymfollow"), recursive=False)
    mounts.attach(mount, os.open(SHM, os.O_PATH))


def _renew_pipes() -> None:
    with suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(PIPES)
    shutil.rmtree(PIPES, ignore_errors=True)
    os.mkdir(PIPES)
    os.chmod(PIPES, 0o777)  # A server runs as its clients' user.
