"""The host's ports: who has each, who must wait, and reserving them with bound sockets."""

import errno
import os
import socket
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack, suppress

import anyio
import msgspec
from msgspec.structs import replace

from asynccontainer.errors import Error, HostError
from asynccontainer.isolators.base import Host, Isolator, Need, Waiting, Workload
from asynccontainer.isolators.network.endpoint import Forward
from asynccontainer.linux.process import pid_namespace
from asynccontainer.runtime.plan import Plan
from asynccontainer.spec import Spec
from asynccontainer.spec.network import EVERY_ADDRESS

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
    """Bind each port, and give it with its descriptor.

    A host port of 0 is picked, and is its `earlier` one if that is free.
    `published` has the engine's, with the containers' names: their rules outlast their sockets.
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


def _bound_to(port: Forward) -> list[int]:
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

    for pid in _bound_to(port):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            match " ".join(process.cmdline()).split():
                case [title, "supervisor", id] if "asynccontainer" in title:
                    return f"the container {id} of another engine (pid {pid})"
            return f"{process.name()!r} (pid {pid})"
    return "a process that the engine cannot see"


class PortIsolator(Isolator):
    """The ports of one engine's containers, each held from admission until release."""

    name = "network/ports"
    backends = ("native", "docker")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        # By id, the admitted containers that publish ports, or may bind any on the host's network.
        self._holders: dict[str, Workload] = {}

    async def recover(self, workloads: Sequence[Workload]) -> None:
        self._holders = {each.id: each for each in workloads if each.pid and self.needs(each)}

    def needs(self, workload: Workload) -> Need | None:
        if workload.spec.ports or workload.spec.network == "host":
            return Need(key=tuple(_fixed(workload.spec)), is_precondition=True)
        return None

    async def prepare(self, workload: Workload) -> Plan | None:
        """Pick the ports that another program will bind. Root's bridge picks and binds its own."""
        spec = workload.spec
        is_on_our_bridge = spec.network == "bridge" and spec.containerizer == "native"
        if not spec.ports or (is_on_our_bridge and os.geteuid() == 0):
            return None
        _pick(workload, self._holders.values())
        return Plan(env=port_variables(workload))

    async def check(self, workload: Workload) -> None:
        """Refuse a port that cannot be bound, unless one of the engine's containers has it."""
        for port in requested(workload.spec):
            # If one of our containers has the port, only the address is checked.
            probed = replace(port, host=0) if self._holder(port) else port
            try:
                _bind_briefly(probed, workload)
            except HostError as error:
                if not isinstance(error, PortTakenError) or await self._is_external(port):
                    raise Error(str(error)) from None

    async def admit(self, workload: Workload, spoken_for: Set[str]) -> Waiting | None:
        """Wait for a fixed port's holder. A request that waits for one reserves nothing."""
        if workload.id in self._holders:
            return None
        for port in _fixed(workload.spec):
            if holder := self._holder(port):
                return Waiting(
                    message=f"waiting for port {port.host}/{port.protocol}, "
                    f"which the container {_shown(holder, workload)} has"
                )
        self._holders[workload.id] = workload
        return None

    async def release(self, workload: Workload) -> None:
        self._holders.pop(workload.id, None)

    def _holder(self, port: Forward) -> Workload | None:
        for holder in self._holders.values():
            held = [*_fixed(holder.spec), *msgspec.convert(holder.ports, list[Forward])]
            if any(each.meets(port.address, port.host, port.protocol) for each in held):
                return holder
        return None

    async def _is_external(self, port: Forward) -> bool:
        """A container on the host's network may have bound a port that its spec does not name."""
        inits = [each.pid for each in self._holders.values() if each.spec.network == "host"]
        if not inits:
            return True
        ours = set(map(pid_namespace, filter(None, inits))) - {None}
        pids = await anyio.to_thread.run_sync(_bound_to, port)
        return ours.isdisjoint(map(pid_namespace, pids))


def port_variables(workload: Workload) -> dict[str, str]:
    """The environment variables that tell a container its ports on the host."""
    numbers: dict[str, list[str]] = {}
    for port, published in zip(workload.spec.ports, workload.ports, strict=True):
        for name in port.env:
            numbers.setdefault(name, []).append(str(published["host"]))
    return {name: ",".join(each) for name, each in numbers.items()}


def requested(spec: Spec) -> list[Forward]:
    """What the spec publishes, with 0 for a host port that is to be picked."""
    return [
        Forward(EVERY_ADDRESS, port.host or 0, 0, port.protocol)
        if spec.network == "host"
        else Forward(port.address, port.host or 0, port.container, port.protocol)
        for port in spec.ports
    ]


def _fixed(spec: Spec) -> list[Forward]:
    """The ports for which the spec names the host's number."""
    return [port for port in requested(spec) if port.host]


def _pick(workload: Workload, others: Iterable[Workload]) -> None:
    """Fill in the ports that the command, Docker or pasta will bind.

    A restart gets the same ones again if they are free.
    """
    state, is_members = workload.state_of("network"), workload.member is not None
    taken = {
        msgspec.convert(port, Forward): _shown(other, workload)
        for other in others
        for port in other.ports
    }
    wanted = requested(workload.spec)
    with ExitStack() as sockets:
        reserved = reserve_all(wanted, state.get("picked", ()), taken, sockets, is_members)
    forwards = [forward for forward, _ in reserved]
    state["picked"] = [each.host for each in forwards]
    workload.ports = msgspec.to_builtins(forwards)


def check_still_free(workload: Workload) -> None:
    """Raise `HostError` if one of the ports that `_pick` gave it has been taken since."""
    for port in msgspec.convert(workload.ports, list[Forward]):
        _bind_briefly(port, workload)


def _bind_briefly(port: Forward, workload: Workload) -> None:
    with ExitStack() as sockets:
        reserve_all([port], (), {}, sockets, workload.member is not None)


def _shown(holder: Workload, asker: Workload) -> str:
    """A member is not told the names of other users' containers."""
    is_hidden = asker.member and (not holder.member or holder.member.uid != asker.member.uid)
    return holder.id if is_hidden else holder.name
