"""The container's network."""

import os
from collections.abc import Hashable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asynccontainer.isolators.base import Exit, Host, Isolator, Verdict, Waiting, Workload
from asynccontainer.isolators.network import host_ports
from asynccontainer.isolators.network.bridge import BridgeNetwork
from asynccontainer.isolators.network.names import name_files
from asynccontainer.isolators.network.usermode import UserModeNetwork
from asynccontainer.linux import traffic
from asynccontainer.runtime.plan import LaunchPlan

_IPV4_COUNTERS, _IPV6_COUNTERS = "net/snmp", "net/snmp6"


def port_variables(workload: Workload) -> dict[str, str]:
    numbers: dict[str, list[str]] = {}
    for port, published in zip(workload.spec.ports, workload.ports, strict=True):
        for name in port.env:
            numbers.setdefault(name, []).append(str(published["host"]))
    return {name: ",".join(each) for name, each in numbers.items()}


def _is_on_our_bridge(workload: Workload) -> bool:
    """Docker's containers share the host's ports with ours, and have a bridge of their own."""
    return workload.spec.network == "bridge" and workload.spec.containerizer == "native"


class NetworkIsolator(Isolator):
    """Gives a container its network, and makes it wait for a port or an address that is held."""

    name = "network"
    _admits_first = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._bridge = BridgeNetwork(host) if os.geteuid() == 0 else UserModeNetwork(host)
        self._ports = host_ports.HostPorts()
        # The ids of the admitted containers that need an address on the bridge.
        self._bridged: set[str] = set()

    async def recover(self, workloads: Sequence[Workload]) -> None:
        for workload in workloads:
            if workload.pid:
                self._hold(workload)
        await self._bridge.recover(workloads)

    async def check(self, workload: Workload) -> None:
        await self._ports.check(workload)
        if _is_on_our_bridge(workload):
            await self._bridge.check(workload)

    async def admit(self, workload: Workload, spoken_for: Set[str]) -> Waiting | None:
        waiting = self._ports.obstacle(workload)
        if not waiting and _is_on_our_bridge(workload) and workload.id not in self._bridged:
            waiting = self._bridge.obstacle(len(self._bridged))
        if not waiting:
            self._hold(workload)
        return waiting

    def _asks_for(self, workload: Workload) -> Hashable:
        return _is_on_our_bridge(workload), *host_ports.fixed(workload.spec)

    def _hold(self, workload: Workload) -> None:
        self._ports.hold(workload)
        if _is_on_our_bridge(workload):
            self._bridged.add(workload.id)

    async def release(self, workload: Workload) -> None:
        self._ports.release(workload)
        self._bridged.discard(workload.id)

    async def prepare(self, workload: Workload) -> LaunchPlan:
        plan = await self._prepare(workload)
        if not workload.spec.ports:
            return plan
        if workload.spec.network == "host":
            host_ports.pick(workload, self._ports.holders.values())
        return replace(plan, env=port_variables(workload))

    async def _prepare(self, workload: Workload) -> LaunchPlan:
        if workload.spec.network == "bridge":
            return replace(await self._bridge.prepare(workload), snapshots=[traffic.COUNTERS])
        files = name_files(workload)
        if workload.spec.network == "host":
            return LaunchPlan(files=files)
        return LaunchPlan(
            namespaces=["net"], files=files, snapshots=[_IPV4_COUNTERS, _IPV6_COUNTERS]
        )

    async def isolate(self, workload: Workload, pid: int) -> None:
        if workload.spec.network == "bridge":
            await self._bridge.isolate(workload, pid)

    async def watch(self, workload: Workload) -> Verdict | None:
        if workload.spec.network == "bridge" and isinstance(self._bridge, UserModeNetwork):
            return await self._bridge.watch(workload)
        return None

    async def usage(self, workload: Workload) -> dict[str, int]:
        """The last figures are the supervisor's, since the link goes with the container."""
        if workload.spec.network == "bridge" and workload.pid:
            with suppress(OSError):
                counters = Path(f"/proc/{workload.pid}", traffic.COUNTERS).read_bytes()
                return traffic.read_traffic(counters)
        return {}

    async def cleanup(self, workload: Workload) -> None:
        if workload.spec.network == "bridge":
            await self._bridge.cleanup(workload)
        workload.ports = []

    async def close(self) -> None:
        await self._bridge.close()

    async def explain(self, workload: Workload, exit: Exit) -> Verdict | None:
        ipv4 = exit.snapshots.get(_IPV4_COUNTERS, "").splitlines()
        counters = dict(zip(*(line.split() for line in (ipv4 or ["", ""])[:2]), strict=False))
        words = exit.snapshots.get(_IPV6_COUNTERS, "").split()
        counters |= zip(words[::2], words[1::2], strict=False)
        if all(counters.get(name, "0") == "0" for name in ("OutNoRoutes", "Ip6OutNoRoutes")):
            return None
        return Verdict(
            message="it tried to reach the network, but has none: "
            'add "network": "bridge" to the spec, or "network": "host"'
        )
