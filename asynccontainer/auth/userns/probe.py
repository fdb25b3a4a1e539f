"""Starting the process that tries the host, in the namespace that containers will be built in."""

import subprocess

from asynccontainer.auth.userns.namespace import user_namespace
from asynccontainer.runtime.interpreter import python_command, python_environment


def start_probe() -> subprocess.Popen[bytes] | None:
    """It waits for a folder's path on its standard input. None if no process can be had."""
    namespace = user_namespace()
    descriptors = [namespace.descriptor()] if namespace else []
    try:
        return subprocess.Popen(
            python_command("runtime.helpers.probe:when_asked", *map(str, descriptors)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            cwd="/",
            env=python_environment(),
        )
    except OSError:
        return None
