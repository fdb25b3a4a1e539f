"""Links, addresses and routes, through pyroute2. Every call blocks, so make it in a thread."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, TypeVar

from pyroute2 import AsyncIPRoute, NetlinkError
from pyroute2.conntrack import AsyncConntrack
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from asynccontainer.isolators.network.endpoint import mac_of, uplinks
from asynccontainer.linux import namespaces
from asynccontainer.linux.descriptors import held

_Result = TypeVar("_Result")
_INSIDE = "eth0"
_USUAL_MTU = 1500


def taken_networks(ignored: str) -> list[IPv4Network]:
    """Where the host has routes in any table, other than by default or through `ignored`."""
    own = index_of(ignored)

    async def read(netlink: Any) -> list[IPv4Network]:
        return [
            IPv4Network((route.get("dst"), route["dst_len"]))
            async for route in await netlink.route("dump", family=socket.AF_INET)
            # A VPN covers the default route with two halves.
            if route["dst_len"] > 1 and (own is None or route.get("oif") != own)
        ]

    return _with_netlink(read)


def uplink_mtu() -> int:
    """The least MTU among the interfaces that have a default route."""
    indexes = set(map(index_of, uplinks()))

    async def read(netlink: Any) -> int:
        links = [await netlink.link("get", index=index) for index in indexes if index]
        return min((int(link.get("mtu")) for (link,) in links), default=_USUAL_MTU)

    return min(_with_netlink(read), 65535)


def index_of(name: str) -> int | None:
    """The interface's index, if it exists."""
    with suppress(OSError):
        return socket.if_nametoindex(name)
    return None


def make_bridge(name: str, subnet: IPv4Network) -> None:
    """Make the bridge, or finish one that is half made. Its MTU follows that of its ports."""
    gateway = str(subnet[1])

    async def make(netlink: Any) -> None:
        if not index_of(name):
            await netlink.link("add", ifname=name, kind="bridge", address=mac_of(gateway))
        _turn_off_ipv6(name)
        index = index_of(name)
        await netlink.addr("replace", index=index, address=gateway, prefixlen=subnet.prefixlen)
        await netlink.link("set", index=index, state="up")

    _with_netlink(make)


def connect(bridge: str, veth: str, pid: int, address: str, gateway: str) -> None:
    """Join that process's network namespace to the bridge by a veth."""
    mtu = uplink_mtu()
    remove(veth)
    namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)

    async def outside(netlink: Any) -> None:
        peer = {"ifname": _INSIDE, "net_ns_fd": namespace, "address": mac_of(address), "mtu": mtu}
        await netlink.link("add", ifname=veth, kind="veth", mtu=mtu, peer=peer)
        _turn_off_ipv6(veth)
        await netlink.link("set", index=index_of(veth), master=index_of(bridge), state="up")
        # Hairpin mode: under br_netfilter, what it sends to its own published port is bridged back.
        await netlink.brport("set", index=index_of(veth), mode=1)

    async def inside(netlink: Any) -> None:
        _turn_off_ipv6(_INSIDE)
        index = index_of(_INSIDE)
        await netlink.link("set", index=index, state="up")
        # The container has no neighbours: even other containers are reached through the gateway.
        await netlink.addr("add", index=index, address=address, prefixlen=32)
        await netlink.route("add", dst=f"{gateway}/32", oif=index, scope="link")
        await netlink.route("add", dst="0.0.0.0/0", gateway=gateway, oif=index)

    def enter() -> None:
        namespaces.join(namespace, ["net"])
        _with_netlink(inside)

    with held(namespace):
        _with_netlink(outside)
        # A short-lived thread enters the namespace, since pyroute2 would fork to do so.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(enter).result()


def remove(name: str) -> None:
    """Delete the link, if it exists."""
    if index := index_of(name):
        try:
            _with_netlink(lambda netlink: netlink.link("del", index=index))
        except OSError as error:
            if error.errno != errno.ENODEV:  # A veth goes by itself, with its namespace.
                raise


def forget_udp_flows(port: int) -> None:
    """Forget the UDP flows to that host port, so that their next datagram meets the rules anew."""

    async def forget(conntrack: Any) -> None:
        wanted = NFCTAttrTuple(proto=socket.IPPROTO_UDP, dport=port)
        flows = [flow async for flow in await conntrack.dump_entries(tuple_orig=wanted)]
        for flow in flows:
            with suppress(NetlinkError):
                await conntrack.entry("del", tuple_orig=flow.tuple_orig)

    _with_netlink(forget, AsyncConntrack)


def _turn_off_ipv6(name: str) -> None:
    with suppress(FileNotFoundError):
        Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")


def _with_netlink(
    requests: Callable[[Any], Awaitable[_Result]], kind: Any = AsyncIPRoute
) -> _Result:
    async def run() -> _Result:
        async with kind() as netlink:
            return await requests(netlink)

    try:
        return asyncio.run(run())
    except NetlinkError as error:
        raise OSError(error.code, os.strerror(error.code)) from None
