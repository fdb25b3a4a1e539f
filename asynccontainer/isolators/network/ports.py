"""Reserving the host's ports with bound sockets, which carry no traffic."""

import errno
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from asynccontainer.errors import HostError
from asynccontainer.isolators.network.endpoint import Forward

_ANOTHER = "Choose another port, or leave the host's port out to have one picked."


class PortTakenError(HostError):
    """Another socket is bound to the port."""


def reserve_all(
    wanted: Sequence[Forward],
    earlier: Sequence[int],
    published: Mapping[Forward, str],
    sockets: ExitStack,
    is_members: bool,
) -> list[tuple[Forward, int]]:
    """Each with its descriptor. A host port of 0 is picked, and is its `earlier` if that is free.

    `published` has the engine's own, with the containers' names: their rules outlast their sockets.
    A member is not told which process has a port.
    """
    before = dict(enumerate(earlier))
    reserved = {
        index: _reserve(port, before.get(index, 0), published, sockets, is_members)
        # Fixed ports first, so that none of them is picked.
        for index, port in sorted(enumerate(wanted), key=lambda item: not item[1].host)
    }
    return [reserved[index] for index in sorted(reserved)]


def _reserve(
    wanted: Forward,
    earlier: int,
    published: Mapping[Forward, str],
    sockets: ExitStack,
    is_members: bool,
) -> tuple[Forward, int]:
    address, protocol = wanted.address, wanted.protocol

    def owner(port: int) -> str | None:
        names = (name for each, name in published.items() if each.meets(address, port, protocol))
        return next((f"the container {name}" for name in names), None)

    port = wanted.host or earlier
    while True:
        subject = f"cannot publish port {port or wanted.container}/{protocol} on {address}"
        try:
            if port and owner(port):
                raise OSError(errno.EADDRINUSE, "")
            holder = sockets.enter_context(_bind(address, port, protocol))
        except OSError as error:
            if port and not wanted.host:
                port = 0
                continue
            if error.errno == errno.EADDRNOTAVAIL:
                raise HostError(
                    f"{subject}: the host has no such address\nName one of its own, or 0.0.0.0."
                ) from None
            if error.errno == errno.EACCES:
                raise HostError(
                    f"{subject}: only root may use ports below net.ipv4.ip_unprivileged_port_start"
                    f"\n{_ANOTHER}"
                ) from None
            if error.errno == errno.EADDRINUSE and port:
                taker = owner(port) or ("a process" if is_members else _process_on(wanted))
                raise PortTakenError(f"{subject}: it is taken by {taker}\n{_ANOTHER}") from None
            raise HostError(f"{subject}: {error.strerror}") from None
        if not owner(bound := holder.getsockname()[1]):
            return Forward(address, bound, wanted.container or bound, protocol), holder.fileno()


def _bind(address: str, port: int, protocol: str) -> socket.socket:
    holder = socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
    try:
        # Connections in TIME_WAIT are no obstacle, and listening shuts out other such binders.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, protocol == "tcp")
        holder.bind((address, port))
        if protocol == "tcp":
            holder.listen(0)
    except OSError:
        holder.close()
        raise
    return holder


def bound_to(port: Forward) -> list[int]:
    """The pids of the visible processes that have a socket on the port, listeners first."""
    import psutil  # Slow to load, and seldom needed.

    pids = []
    with suppress(psutil.Error, OSError):
        found = psutil.net_connections("tcp" if port.protocol == "tcp" else "udp")
        for each in sorted(found, key=lambda each: bool(each.raddr)):
            if each.pid and each.laddr:
                address = "0.0.0.0" if each.laddr.ip == "::" else each.laddr.ip
                if port.meets(address.removeprefix("::ffff:"), each.laddr.port, port.protocol):
                    pids.append(each.pid)
    return pids


def _process_on(port: Forward) -> str:
    import psutil

    for pid in bound_to(port):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            match " ".join(process.cmdline()).split():
                case [title, "supervisor", id] if "asynccontainer" in title:
                    return f"the container {id} of another engine (pid {pid})"
            return f"{process.name()!r} (pid {pid})"
    return "a process that the engine cannot see"
