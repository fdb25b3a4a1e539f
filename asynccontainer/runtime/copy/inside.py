"""A container's tree, for a worker that is in its mount namespace."""

import errno
import os

from asynccontainer.linux import capabilities, mounts
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.paths import open_in_root
from asynccontainer.runtime.copy.tree import HostTree
from asynccontainer.runtime.init.accounts import ContainerUser

_RIGHTS = capabilities.mask_of(["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETUID", "SETGID"])
# Their files look regular, but act on the kernel or wait for it.
_KERNEL_FILE_SYSTEMS = {
    0x9FA0: "proc",
    0x62656572: "sysfs",
    0x27E0EB: "cgroup",
    0x63677270: "cgroup2",
    0x1CD1: "devpts",
    0x19800202: "mqueue",
    0x64626720: "debugfs",
    0x74726163: "tracefs",
    0x73636673: "securityfs",
    0x62656570: "configfs",
    0xCAFE4A11: "bpf",
    0x6E736673: "nsfs",
}


class ContainerTree(HostTree):
    """A container's side of a copy, with root's rights until a path leads through a link.

    The container may have made that link, so from then on the rights are those of its user.
    """

    place = "in the container"
    may_link_target = True
    kept_modes = 0o1777

    def __init__(self, root: int, descriptors: int, account: ContainerUser, workdir: str) -> None:
        self._root = root
        self._descriptors = descriptors
        self._account = account
        self._workdir = workdir
        self._is_user = False
        capabilities.set_capabilities(_RIGHTS)

    def find(self, path: str, flags: int = 0) -> int:
        path = os.path.join(self._workdir, path)
        if self._account.uid and not self._is_user:
            try:
                return open_in_root(self._root, path, os.O_PATH | flags, links=False)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
            self._become_user()
        return open_in_root(self._root, path, os.O_PATH | flags)

    def give_away(self, new: int) -> None:
        os.chown(str(new), self._account.uid, self._account.gid, dir_fd=self._descriptors)

    def may_give_to(self, uid: int, gid: int) -> bool:
        if self._is_user:
            return super().may_give_to(uid, gid)
        return own_ids().has_user(uid) and own_ids().has_group(gid)

    def is_kernels(self, found: int) -> bool:
        return mounts.file_system_of(found) in _KERNEL_FILE_SYSTEMS

    def is_mounted_on(self, directory: int, found: int) -> bool:
        return mounts.place_of(directory)[0] != mounts.place_of(found)[0]

    def explain(self, error: OSError) -> str:
        text = super().explain(error)
        if self._is_user and isinstance(error, PermissionError):
            text += "\nA link is followed with the container's user's rights; give the real path."
        return text

    def _become_user(self) -> None:
        # The real ids stay, by which the engine's hang-up may still signal us.
        os.setgroups(list(filter(own_ids().has_group, self._account.groups)))
        os.setresgid(-1, self._account.gid, -1)
        os.setresuid(-1, self._account.uid, -1)
        capabilities.set_capabilities(0)
        self._is_user = True
