"""What one container has on the bridge, and the names that follow from it."""

from ipaddress import IPv4Address
from pathlib import Path

import msgspec

# Every engine's bridge starts with the first, and every veth with the second.
BRIDGES, VETHS = "acb-", "acv"


class Forward(msgspec.Struct, frozen=True):
    address: str
    host: int
    container: int
    protocol: str

    def meets(self, address: str, host: int, protocol: str) -> bool:
        overlap = address == self.address or "0.0.0.0" in (address, self.address)
        return overlap and (host, protocol) == (self.host, self.protocol)


class Owner(msgspec.Struct, frozen=True):
    """The member whose container it is."""

    uid: int
    # The first and last of each range of host uids that are the member's, its own included.
    uids: tuple[tuple[int, int], ...]


class BridgeEndpoint(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    forwards: list[Forward]
    allow: list[str]
    # The name servers that it may ask wherever they are, and the one behind the bridge's address.
    resolvers: list[str]
    relay: str | None
    # None for root.
    owner: Owner | None = None


def uplinks() -> list[str]:
    """The host's interfaces that have a default route, or half of one as a VPN's has."""
    routes = map(str.split, Path("/proc/thread-self/net/route").read_text().splitlines()[1:])
    return [route[0] for route in routes if route[7] in ("00000000", "00000080")]


def bridge_name(engine_id: str) -> str:
    return BRIDGES + engine_id[:8]


def veth_prefix(engine_id: str) -> str:
    return VETHS + engine_id[:8]


def veth_name(engine_id: str, address: str) -> str:
    return veth_prefix(engine_id) + IPv4Address(address).packed[2:].hex()


def mac_of(address: str) -> str:
    """It follows from the address, so no neighbour's cache is wrong when that is used again."""
    return "02:ac:" + IPv4Address(address).packed.hex(":")
