"""A container's network namespace: its traffic counters, and a firewall for what it sends.

The firewall is an nftables table, loaded by netlink since an ordinary user may have no `nft`.
Routes would not do: a socket that is bound to an interface sends past them.
"""

import os
import socket
import struct
from collections.abc import Iterable, Iterator

# Under /proc/PID.
COUNTERS = "net/dev"


def read_traffic(counters: bytes) -> dict[str, int]:
    """The bytes that eth0 has carried, by the names of `Usage`, or nothing if there is no eth0."""
    for line in counters.splitlines():
        name, _, numbers = line.partition(b":")
        # Eight columns are about what it received, and then come those about what it sent.
        if name.strip() == b"eth0" and len(columns := numbers.split()) == 16:
            return {"net_received": int(columns[0]), "net_sent": int(columns[8])}
    return {}


_NETFILTER, _NFTABLES, _IPV4 = 12, 10, 2
_BEGIN, _END = 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = (_NFTABLES << 8 | number for number in (0, 3, 6))
_REQUEST, _ACK, _CREATE, _APPEND = 0x1, 0x4, 0x400, 0x800
_NESTED = 0x8000
_OUTPUT_HOOK, _ACCEPT = 3, 1
_VERDICT_REGISTER, _REGISTER = 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_OUTPUT_INTERFACE, _LOOPBACK_INDEX = 5, 1
_DIRECTION, _REPLY = 1, b"\1"
_PROHIBITED = b"\x0d"
_NAME_SERVICE = (53).to_bytes(2, "big")
_TABLE, _CHAIN = "asynccontainer", "output"


def load_firewall(closed: Iterable[str], name_servers: Iterable[str]) -> None:
    """Close these IPv4 networks, but for replies and for port 53 of the name servers."""
    accept = _step("immediate", _VERDICT_REGISTER, [None, [_ACCEPT]])
    reject = _step("reject", 0, _PROHIBITED)
    interface = _step("meta", _REGISTER, _OUTPUT_INTERFACE)
    port = _step("payload", _REGISTER, _TRANSPORT_HEADER, 2, 2)
    rules = [
        interface + _equals(struct.pack("I", _LOOPBACK_INDEX)) + accept,
        _step("ct", _REGISTER, _DIRECTION) + _equals(_REPLY) + accept,
        *(_goes_to(each) + port + _equals(_NAME_SERVICE) + accept for each in name_servers),
        *(_goes_to(each) + reject for each in closed),
    ]
    _load(
        (_NEW_TABLE, _fields(_TABLE)),
        (_NEW_CHAIN, _fields(_TABLE, None, _CHAIN, [_OUTPUT_HOOK, 0], _ACCEPT, None, "filter")),
        *((_NEW_RULE, _fields(_TABLE, _CHAIN) + _attribute(4 | _NESTED, each)) for each in rules),
    )


def _goes_to(text: str) -> bytes:
    from ipaddress import IPv4Network  # Supervisors load this module, and do not need it.

    network = IPv4Network(text)
    return (
        _step("payload", _REGISTER, _NETWORK_HEADER, 16, 4)
        + _step("bitwise", _REGISTER, _REGISTER, 4, [network.netmask.packed], [bytes(4)])
        + _equals(network.network_address.packed)
    )


def _equals(value: bytes) -> bytes:
    return _step("cmp", _REGISTER, 0, [value])


def _step(name: str, *values: object) -> bytes:
    return _fields([name, list(values)])


def _fields(*values: object) -> bytes:
    """Attributes numbered from 1, in the order of the kernel's nf_tables.h. None skips one."""
    encoded = b""
    for number, value in enumerate(values, 1):
        if isinstance(value, list):
            encoded += _attribute(number | _NESTED, _fields(*value))
        elif isinstance(value, int):
            encoded += _attribute(number, value.to_bytes(4, "big"))
        elif isinstance(value, str):
            encoded += _attribute(number, value.encode() + b"\0")
        elif isinstance(value, bytes):
            encoded += _attribute(number, value)
    return encoded


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    header = struct.pack("IHH8x", 20 + len(body), kind, _REQUEST | flags)
    return header + struct.pack(">BxH", _IPV4, _NFTABLES) + body


def _load(*changes: tuple[int, bytes]) -> None:
    """All or none. Only the last is acknowledged, and any error arrives before that."""
    *earlier, (last_kind, last_body) = changes
    batch = [
        _message(_BEGIN, 0, b""),
        *(_message(kind, _CREATE | _APPEND, body) for kind, body in earlier),
        _message(last_kind, _CREATE | _APPEND | _ACK, last_body),
        _message(_END, 0, b""),
    ]
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as link:
        link.send(b"".join(batch))
        (code,) = struct.unpack_from("i", link.recv(65536), 16)
    if code:
        raise OSError(-code, os.strerror(-code))


def netlink_records(data: bytes, header: str = "IH10x") -> Iterator[tuple[int, bytes]]:
    """The type and body of each netlink message, or with the header "HH" of each attribute."""
    size = struct.calcsize(header)
    while len(data) >= size:
        length, kind = struct.unpack_from(header, data)
        yield kind, data[size:length]
        data = data[max(length + 3 & ~3, size) :]
