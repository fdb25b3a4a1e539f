"""Linux capabilities, as masks with bit N set for capability N."""

import errno
import struct
from collections.abc import Iterable

from asynccontainer.linux.libc import syscall

NAMES = (
    "CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID",
    "SETPCAP", "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW",
    "IPC_LOCK", "IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT",
    "SYS_ADMIN", "SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD",
    "LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG",
    "WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE",
)  # fmt: skip

_PR_SET_KEEPCAPS = 8
_PR_CAPBSET_DROP = 24
_VERSION_3 = 0x20080522


def mask_of(names: Iterable[str]) -> int:
    """The mask with these capabilities."""
    return sum(1 << NAMES.index(name) for name in set(names))


def names_in(mask: int) -> frozenset[str]:
    """The capabilities in a mask."""
    return frozenset(name for number, name in enumerate(NAMES) if mask >> number & 1)


def held_capabilities() -> int:
    """The capabilities that this process has, and that a program it starts can have too."""
    with open("/proc/self/status", "rb") as file:
        masks = dict(line.split() for line in file if line.startswith(b"Cap"))
    return int(masks[b"CapEff:"], 16) & int(masks[b"CapBnd:"], 16)


def limit_bounding_set(mask: int) -> None:
    """Drop all others from the bounding set, even those newer than `NAMES`. Needs SETPCAP."""
    for number in range(64):
        if mask >> number & 1:
            continue
        try:
            syscall("prctl", _PR_CAPBSET_DROP, number)
        except OSError as error:
            if error.errno == errno.EINVAL:  # Past the kernel's last capability.
                return
            raise


def keep_across_change_of_user() -> None:
    """Keep the permitted set on leaving uid 0. The next execve ends that."""
    syscall("prctl", _PR_SET_KEEPCAPS, 1)


def set_capabilities(mask: int, *, dormant: int = 0) -> None:
    """Make `mask` the effective and permitted sets, and empty the inheritable and ambient ones.

    Those in `dormant` stay permitted, but have no effect until they are set again.
    """
    effective = mask & ~dormant
    low, high = (effective & 0xFFFFFFFF, mask & 0xFFFFFFFF), (effective >> 32, mask >> 32)
    header = struct.pack("Ii", _VERSION_3, 0)
    syscall("capset", header, struct.pack("6I", *low, 0, *high, 0))
