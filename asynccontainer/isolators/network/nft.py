"""Running the `nft` program."""

import errno
import os
import shutil
import subprocess

from asynccontainer.errors import Error

OTHER_NETWORKS = 'use the network "host" or "none"'
_SECONDS = 20


def which(name: str) -> str | None:
    """The path of an administrator's program, which a service's PATH may leave out."""
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def program() -> str:
    """The path of `nft`, or an error that says how to install it."""
    if found := which("nft"):
        return found
    raise Error(
        "a bridge needs the program nft, which is missing\n"
        f"Install the package nftables, or {OTHER_NETWORKS}."
    )


def run(script: str, *options: str) -> str:
    """Run `nft`, and give its output. The kernel takes all of the script or none of it."""
    command = [program(), *options, *(["-f", "-"] if script else [])]
    try:
        done = subprocess.run(
            command, input=script, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"nft did not answer in {_SECONDS} s") from None
    if done.returncode < 0:
        raise OSError(errno.EAGAIN, f"nft was killed by signal {-done.returncode}")
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0].rpartition("Error: ")[2]
        raise OSError(f"nft says: {cause}")
    return done.stdout
