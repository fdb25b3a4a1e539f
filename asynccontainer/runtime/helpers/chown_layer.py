"""A chown layer: root's copies of the files that others own in a layer, stacked right above it.

A container with a single id sees root's files as its own, and could change nobody else's.
"""

import fcntl
import os
import shutil
import stat

from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import remove_tree

CHOWN_LAYER_SUFFIX = ".single"


def make_chown_layer(layer: str) -> None:
    """Make a layer's chown layer, whole or not at all. It is empty if root owns everything."""
    finished, draft = layer + CHOWN_LAYER_SUFFIX, f"{layer}{CHOWN_LAYER_SUFFIX}.draft"
    with held(os.open(layer, os.O_RDONLY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(finished):
            remove_tree(draft)
            if not _copy_foreign(layer, draft):
                os.mkdir(draft)
            os.rename(draft, finished)


def _copy_foreign(source: str, target: str) -> bool:
    """Whether the directory holds, or is, anything of somebody else's."""
    with os.scandir(source) as listing:
        entries = list(listing)
    is_needed = os.lstat(source).st_uid != 0
    for entry in entries:
        copy, found = f"{target}/{entry.name}", entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(found.st_mode):
            is_needed |= _copy_foreign(entry.path, copy)
        elif found.st_uid:
            is_needed = True
            os.makedirs(target, exist_ok=True)
            _copy(entry.path, copy, found)
    if is_needed:
        os.makedirs(target, exist_ok=True)
        # No attributes: an opaque directory here would hide the layer's own.
        _finish(target, os.lstat(source))
    return is_needed


def _copy(source: str, target: str, found: os.stat_result) -> None:
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISFIFO(found.st_mode):
        os.mkfifo(target, stat.S_IMODE(found.st_mode))
    elif stat.S_ISREG(found.st_mode):
        shutil.copy2(source, target)
        _finish(target, found)


def _finish(path: str, like: os.stat_result) -> None:
    with held(os.open(path, os.O_RDONLY)) as file:
        os.fchmod(file, stat.S_IMODE(like.st_mode))
        os.utime(file, ns=(like.st_atime_ns, like.st_mtime_ns))
        os.fsync(file)
