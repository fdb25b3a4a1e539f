"""Following what others change in the host's network: its nftables rules, and its routes."""

import logging
import socket
from collections.abc import Awaitable, Callable

import anyio

from asynccontainer.errors import Error
from asynccontainer.linux.netns import netlink_records

_log = logging.getLogger("asynccontainer")
_NETLINK_NETFILTER = 12
_NFTABLES_GROUP = 1 << 6
_IPV4_ROUTE_GROUP, _IPV4_NETCONF_GROUP = 1 << 6, 1 << 23
# The message types for the deletion of a table, a chain and a rule.
_DELETIONS = {10 << 8 | number for number in (2, 5, 8)}
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 10

_Reaction = Callable[[], Awaitable[None]]


async def follow_rules(repair: _Reaction) -> None:
    """Call `repair` at the start and after each deletion in an engine's tables, until cancelled."""

    def matters(kind: int, message: bytes) -> bool:
        return kind in _DELETIONS and b"asynccontainer" in message

    await _follow(_NETLINK_NETFILTER, _NFTABLES_GROUP, matters, repair)


async def follow_routes(react: _Reaction) -> None:
    """Call `react` at the start and after each change of routes or forwarding, until cancelled."""
    groups = _IPV4_ROUTE_GROUP | _IPV4_NETCONF_GROUP
    await _follow(socket.NETLINK_ROUTE, groups, lambda _kind, _message: True, react)


async def _follow(
    protocol: int, groups: int, matters: Callable[[int, bytes], bool], react: _Reaction
) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as netlink:
        netlink.bind((0, groups))
        netlink.setblocking(False)
        while True:
            await _retry(react)
            while not _drain(netlink, matters):
                await anyio.wait_readable(netlink)


async def _retry(react: _Reaction) -> None:
    delay = _FIRST_RETRY_SECONDS
    while True:
        try:
            return await react()
        except Error as error:
            if delay == _FIRST_RETRY_SECONDS:
                _log.warning("%s", error)
        await anyio.sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY_SECONDS)


def _drain(netlink: socket.socket, matters: Callable[[int, bytes], bool]) -> bool:
    found = False
    while True:
        try:
            packet = netlink.recv(65536)
        except BlockingIOError:
            return found
        except OSError:  # The socket overflowed, so a change may have been missed.
            return True
        found |= any(matters(kind, body) for kind, body in netlink_records(packet))
