"""The settings that hold addresses: the metrics listener, the bridge and the registries."""

import ipaddress
import re

from asynccontainer.spec.images import DOCKER_HUB, canonical_registry
from asynccontainer.spec.problems import Invalid, expected

_LOOPBACK = "127.0.0.1"
_SPECIAL = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_URL = rf"(?:https?://)?{_HOST}(?:/[A-Za-z0-9._-]+)*"


def read_listener(text: str) -> tuple[str, int] | None:
    """The address and port in `[ADDRESS:]PORT`, or None for `off`.

    A name is not looked up, since that could hang or change.
    """
    if text.strip() == "off":
        return None
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]+):)?([0-9]{1,5})", text.strip())
    try:
        if match and 0 < int(match[3]) < 65536:
            host = match[1] or match[2] or _LOOPBACK
            address = ipaddress.ip_address(_LOOPBACK if host == "localhost" else host)
            return str(address), int(match[3])
    except ValueError:
        pass
    raise expected('PORT or ADDRESS:PORT, such as "9464", "0.0.0.0:9464" or "[::1]:9464"', text)


def read_subnet(text: str) -> ipaddress.IPv4Network:
    """The bridge's subnet."""
    try:
        subnet = ipaddress.IPv4Network(text.strip())
    except ValueError:
        raise expected('an IPv4 subnet, such as "10.213.0.0/22"', text) from None
    if not 16 <= subnet.prefixlen <= 30:
        raise expected("a subnet from /16 to /30", text)
    if any(subnet.overlaps(ipaddress.IPv4Network(each)) for each in _SPECIAL):
        raise expected('a subnet of ordinary addresses, such as "10.213.0.0/22"', text)
    return subnet


def read_mirrors(text: str) -> tuple[tuple[str, str], ...]:
    """Pairs of a registry and its mirror's URL, in order."""
    pairs = []
    for item in _items(text):
        registry, equals, url = (part.strip() for part in item.rpartition("="))
        if not _matches(_URL, url):
            raise expected('URL or REGISTRY=URL, such as "nvcr.io=https://mirror.example"', item)
        url = url if "://" in url else f"https://{url}"
        pairs.append((_read_host(registry) if equals else DOCKER_HUB, url))
    return tuple(dict.fromkeys(pairs))


def read_hosts(text: str) -> tuple[str, ...]:
    """The hosts and address ranges of insecure registries."""
    items = [item.removeprefix("http://") for item in _items(text)]
    return tuple(dict.fromkeys(_read_range(each) or _read_host(each) for each in items))


def _read_range(text: str) -> str | None:
    try:
        return str(ipaddress.ip_network(text, strict=False)) if "/" in text else None
    except ValueError:
        return None


def _items(text: str) -> list[str]:
    if "@" in text:  # It may hold a password, so it is not repeated.
        raise Invalid("it cannot hold credentials; use `asynccontainer login`")
    return [item.strip().rstrip("/") for item in text.split(",") if item.strip()]


def _read_host(text: str) -> str:
    if not _matches(_HOST, text):
        raise expected('HOST or HOST:PORT, such as "registry.example:5000"', text)
    return canonical_registry(text)


def _matches(pattern: str, text: str) -> bool:
    match = re.fullmatch(pattern, text)
    return match is not None and 0 < int(match["port"] or 443) < 65536
