"""Letting the host's interfaces pass answers and published ports on to a bridge, and no more.

Forwarding is turned on for each interface, never by `ip_forward`, which resets other settings.
One table, shared by all engines, both guards those interfaces and records which to put back.
"""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from asynccontainer.errors import PASSING_ERRNOS
from asynccontainer.isolators.network import nft
from asynccontainer.isolators.network.endpoint import BRIDGES, VETHS

_SETTINGS = Path("/proc/sys/net/ipv4/conf")
TABLE = "ip asynccontainer"
_GUARD = f"""
table {TABLE} {{
  set opened {{ type ifname; }}
  chain forward {{ type filter hook forward priority -1; }}
}}
flush chain {TABLE} forward
add rule {TABLE} forward ct state established,related accept
add rule {TABLE} forward ct status dnat accept
add rule {TABLE} forward iifname @opened drop
"""


def set_option(interface: str, name: str, value: int) -> None:
    """Set one of an interface's IPv4 sysctls."""
    (_SETTINGS / interface / name).write_text(str(value))


def closed() -> set[str]:
    """The host's interfaces that do not forward, less any that `nft` has no way to name."""
    return {
        name
        for name in os.listdir(_SETTINGS)
        if not name.startswith((BRIDGES, VETHS))
        and name not in ("all", "default", "lo")
        and not set(name) & set('"*\\')
        and forwards(name) is False
    }


def is_router() -> bool:
    """Whether the administrator has set `ip_forward`, and so wants every interface to forward."""
    return bool(forwards("all"))


def opened() -> set[str]:
    """The interfaces on which some engine has turned forwarding on."""
    return {name for item in _listing() for name in item.get("set", {}).get("elem", ())}


def is_guarded() -> bool:
    """Whether the shared table has its rules."""
    return any("rule" in item for item in _listing())


def _listing() -> list[dict[str, Any]]:
    try:
        return list(json.loads(nft.run("", "-j", "list", "table", *TABLE.split()))["nftables"])
    except OSError as error:
        if error.errno in PASSING_ERRNOS:
            raise
        return []  # There is no such table.


def turn_on(interfaces: Collection[str]) -> None:
    """Guard these interfaces, and then turn their forwarding on."""
    if interfaces:
        names = ", ".join(f'"{name}"' for name in interfaces)
        nft.run(f"{_GUARD}add element {TABLE} opened {{ {names} }}\n")
    _set_all(interfaces, 1)


def restore(known: Collection[str]) -> None:
    """Turn forwarding off again, unless another bridge needs it or the host is now a router."""
    if any(name.startswith(BRIDGES) for name in os.listdir(_SETTINGS)):
        return
    if not is_router():
        _set_all({*known, *opened()}, 0)
    drop_guard()


def drop_guard() -> None:
    """Delete the shared table."""
    nft.run(f"add table {TABLE}\ndelete table {TABLE}\n")


def _set_all(interfaces: Collection[str], value: int) -> None:
    for name in interfaces:
        with suppress(FileNotFoundError):
            set_option(name, "forwarding", value)


def forwards(interface: str) -> bool | None:
    """Whether the interface forwards, or None if it has gone."""
    with suppress(FileNotFoundError):
        return (_SETTINGS / interface / "forwarding").read_text().strip() != "0"
    return None
