"""A throwaway process that tries the steps of a launch which some hosts refuse.

It prints a line, STEP ERRNO, for each that fails.
"""

import os
from collections.abc import Callable
from functools import partial

from asynccontainer.linux import mounts, namespaces
from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.paths import remove_tree


def main(directory: str, user_namespace: str = "") -> None:
    """Attempt the steps, with `directory` as scratch space."""
    if user_namespace:
        namespaces.join(int(user_namespace), ["user"])
    die_with_parent()  # The next engine's probe uses the same directory.
    if not _try("mount", _own_mounts):
        return
    for kind in ("ipc", "uts", "cgroup", "net", "pid"):
        _try(kind, partial(namespaces.unshare, [kind]))
    remove_tree(directory)
    for name in ("lower", "upper", "work"):
        os.makedirs(f"{directory}/{name}", 0o700)
    if os.fork() == 0:
        try:
            die_with_parent()
            _try("proc", partial(mounts.new_mount, "proc", {}, ("nosuid", "nodev", "noexec")))
            _try("overlay", partial(_mount_overlay, directory))
        finally:
            os._exit(0)
    os.wait()
    remove_tree(directory)


def _try(step: str, action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError as error:
        print(step, error.errno, flush=True)
        return False
    return True


def _own_mounts() -> None:
    namespaces.unshare(["mount"])
    mounts.make_all_private()


def _mount_overlay(directory: str) -> None:
    # In a namespace of its own, the mount has gone when the parent removes its directories.
    namespaces.unshare(["mount"])
    os.chdir(directory)
    is_root = own_ids().are_the_hosts
    # The mount may succeed without these, and then keeps showing what was deleted.
    os.setxattr("lower", f"{'trusted' if is_root else 'user'}.overlay.opaque", b"y")
    options = "lowerdir=lower,upperdir=upper,workdir=work,volatile" + ",userxattr" * (not is_root)
    mounts.mount_by_path("overlay", "lower", options)
    os.mkdir("lower/made")  # Where the kernel dislikes the work directory, it mounts read-only.
