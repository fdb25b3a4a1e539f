"""The kernel's parameters that a container may set: those of its own namespaces."""

import re
from typing import Literal

from asynccontainer.spec import fields
from asynccontainer.spec.problems import Invalid, expected

PING_GROUPS = "net.ipv4.ping_group_range"
_NAME = re.compile(r"[a-z0-9_-]+(\.[A-Za-z0-9_-]+){1,8}")
_VALUE = re.compile(r"[ -~\t]{1,1024}")
_OF_IPC = re.compile(
    r"kernel\.(msgmax|msgmnb|msgmni|sem|shmall|shmmax|shmmni|shm_rmid_forced)|fs\.mqueue\..+"
)
# The host's root writes a member's values, so the kernel's own checks do not bind them. These take
# none of the host's resources, load no module, and have no effect outside the namespace.
_FOR_MEMBERS = re.compile(
    r"""kernel\.(domainname|msgmax|msgmnb|msgmni|sem|shmall|shmmax|shmmni|shm_rmid_forced)
    |fs\.mqueue\..+
    |net\.core\.somaxconn
    |net\.ipv4\.(ip_local_port_range|ip_local_reserved_ports|ip_unprivileged_port_start)
    |net\.ipv4\.(ping_group_range|tcp_fin_timeout|tcp_syncookies|tcp_tw_reuse)
    |net\.ipv4\.tcp_keepalive_(time|intvl|probes)
    |net\.ipv6\.conf\.(all|default|lo)\.disable_ipv6""",
    re.VERBOSE,
)


def namespace_of(name: str) -> Literal["net", "ipc", "uts"] | None:
    """The kind of namespace that has its own value of the parameter."""
    if name.startswith("net."):
        return "net"
    if _OF_IPC.fullmatch(name):
        return "ipc"
    return "uts" if name == "kernel.domainname" else None


def is_for_members(name: str) -> bool:
    """Whether a member of a shared agent may set the parameter."""
    return bool(_FOR_MEMBERS.fullmatch(name))


def _check(sysctls: dict[str, str]) -> dict[str, str]:
    for name, value in sysctls.items():
        if len(name) > 200 or not _NAME.fullmatch(name):
            raise Invalid('expected a name with dots, such as "net.core.somaxconn"', name)
        if name == "kernel.hostname":
            raise Invalid('give "hostname" in its place', name)
        if not namespace_of(name):
            raise Invalid("this is the whole host's, not a namespace's; set it on the host", name)
        if not _VALUE.fullmatch(value):
            raise Invalid(str(expected("one line of 1 to 1024 ASCII characters", value)), name)
        if name == PING_GROUPS and not re.fullmatch(r"\s*[0-9]{1,10}\s+[0-9]{1,10}\s*", value):
            raise Invalid(str(expected('the first and last group, such as "0 1000"', value)), name)
        # The bridge's link is made after the parameters are set, and starts from the defaults.
        if ".eth0." in name:
            raise Invalid('eth0 is made later; write "default" in its place', name)
    return sysctls


SYSCTLS = fields.LABELS.then(_check)
