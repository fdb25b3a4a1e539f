"""The one directory in the host's /dev/shm that holds the directories of a user's MPS daemons.

It is never removed: containers with the host's /dev/shm have a mask over it, which hides later
daemons too and would go with it.
"""

import os
import stat
from contextlib import suppress


def path() -> str:
    """The path of this user's directory."""
    return f"/dev/shm/asynccontainer-mps-{os.geteuid()}"


def make() -> bool:
    """Make the directory, and say whether it is ours alone. Anybody may have taken its name."""
    with suppress(OSError):
        os.mkdir(path(), 0o700)
    with suppress(OSError):
        found = os.lstat(path())
        is_private = stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
        return is_private and found.st_uid == os.geteuid()
    return False
