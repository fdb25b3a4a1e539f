"""The nodes in /dev that every container has, and those of the host that a spec asks for."""

import os
import stat

import anyio.to_thread

from asynccontainer.errors import SpecError
from asynccontainer.gpu.driver.nodes import is_gpu_node
from asynccontainer.isolators.filesystem import host_devices
from asynccontainer.runtime.plan import DeviceRule, Node
from asynccontainer.settings import Settings
from asynccontainer.spec import Spec

_STANDARD = (
    Node(path="/dev/null", major=1, minor=3),
    Node(path="/dev/zero", major=1, minor=5),
    Node(path="/dev/full", major=1, minor=7),
    Node(path="/dev/random", major=1, minor=8),
    Node(path="/dev/urandom", major=1, minor=9),
    Node(path="/dev/tty", major=5, minor=0),
)
# The multiplexer and the terminals of the container's own devpts.
_TERMINALS = (DeviceRule(major=5, minor=2), DeviceRule(major=136))
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}


def check_gpus_can_be_given(spec: Spec, settings: Settings) -> None:
    """Refuse a request for GPUs while their isolator is off, since no other would notice it."""
    if spec.resources.gpus and "gpu/nvidia" not in settings.isolation:
        raise SpecError(
            "the spec asks for GPUs, but the gpu/nvidia isolator is off; add it to --isolation"
        )


async def nodes(spec: Spec) -> list[Node]:
    """The standard device nodes, and those that the spec names."""
    of_host = await anyio.to_thread.run_sync(list, host_devices.nodes()) if spec.privileged else []
    found = {node.path: node for node in (*of_host, *_STANDARD)}
    for path in spec.devices:  # It may lie on a file server that hangs.
        node = await anyio.to_thread.run_sync(_host_node, path, abandon_on_cancel=True)
        found[node.path] = node
    return list(found.values())


def links(spec: Spec) -> dict[str, str]:
    """The symlinks in /dev. The command's terminal is also the console, where inits write."""
    has_own_dev = all(each.target != "/dev" for each in spec.volumes)
    return _LINKS | ({"/dev/console": "pts/0"} if spec.tty and has_own_dev else {})


def rules(spec: Spec) -> list[DeviceRule]:
    """The devices that the container may open beside its nodes."""
    return [*_TERMINALS, *(host_devices.rules() if spec.privileged else ())]


def _host_node(path: str) -> Node:
    """A node outside the host's /dev appears in the container's under its last name."""
    try:
        found = os.stat(path)
    except OSError as error:
        raise SpecError(f"devices: cannot use {path!r}: {error.strerror}") from None
    is_character = stat.S_ISCHR(found.st_mode)
    if not is_character and not stat.S_ISBLK(found.st_mode):
        raise SpecError(f"devices: {path!r} is not a device node")
    major, minor = os.major(found.st_rdev), os.minor(found.st_rdev)
    if is_character and is_gpu_node(major, minor):
        raise SpecError(
            f"devices: {path!r} belongs to an NVIDIA GPU; ask for GPUs with resources.gpus"
        )
    target = path if path.startswith("/dev/") else f"/dev/{os.path.basename(path)}"
    return host_devices.copy_of(path, found, target)
