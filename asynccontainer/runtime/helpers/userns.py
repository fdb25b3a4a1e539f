"""Short programs that an ordinary user's engine runs in its user namespace."""

import errno
import os
import sys

from asynccontainer.linux import namespaces
from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.linux.paths import remove_tree


def found_namespace() -> None:
    """Make a user namespace, print the errno, and stay until the engine has opened it."""
    code = 0
    try:
        namespaces.unshare(["user"])
        namespaces.unshare(["mount"])  # AppArmor allows the first, and then refuses this.
    except OSError as error:
        code = error.errno or errno.ENOSYS
    print(code, flush=True)
    sys.stdin.read()


def run_in_namespace(descriptor: str, action: str, *paths: str) -> None:
    """Remove the paths, or make their chown layers, in that user namespace. Exit with the errno."""
    try:
        namespaces.join(int(descriptor), ["user"])
        die_with_parent()
        for path in paths:
            if action == "remove":
                remove_tree(path)
            else:
                from asynccontainer.runtime.helpers.chown_layer import make_chown_layer

                make_chown_layer(path)
    except OSError as error:
        os._exit(error.errno or errno.EIO)
    except RecursionError:
        os._exit(errno.ENAMETOOLONG)
