"""The processes that a first launch waits for, which can start before the engine is loaded."""

import socket
import subprocess
import sys
from typing import NamedTuple

from asynccontainer.auth.userns import user_namespace
from asynccontainer.errors import error_for
from asynccontainer.runtime import protocol
from asynccontainer.runtime.interpreter import python_command, python_environment

# The process, and the socket for requests. It ends when that is closed.
LauncherProcess = tuple[subprocess.Popen[bytes], socket.socket]


class Prewarmed(NamedTuple):
    """Neither process touches anything until it is asked, and both end with their starter."""

    launcher: LauncherProcess
    trial: subprocess.Popen[bytes] | None


def start_launcher() -> LauncherProcess:
    """Start a launcher, in the user namespace of an engine that is not root's."""
    namespace = user_namespace()
    joined = [namespace.descriptor()] if namespace else []
    ours, theirs = protocol.pair()
    descriptors = map(str, [theirs.fileno(), *(joined or [-1])])
    try:
        with theirs:
            process = subprocess.Popen(
                python_command("runtime.launcher:start", *descriptors),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *joined],
                cwd="/",
                env=python_environment(),
                start_new_session=True,
            )
    except OSError as error:
        ours.close()
        text = f"cannot start the launcher with {sys.executable}: {error}"
        raise error_for(error, text) from None
    return process, ours
