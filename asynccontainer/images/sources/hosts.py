"""Facts about a server's address: whether it is loopback or insecure, and its proxy."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from asynccontainer.errors import Error


def port_of(url: Url) -> int:
    """The URL's port, or its scheme's default."""
    return url.port or (443 if url.scheme == "https" else 80)


def _is_within(url: Url, network: str) -> bool:
    try:
        address = ipaddress.ip_address((url.host or "").strip("[]"))
        return address in ipaddress.ip_network(network.strip("[]"), strict=False)
    except ValueError:
        return False


def is_loopback(url: Url) -> bool:
    """Whether the URL names this host by a loopback address."""
    return url.host == "localhost" or _is_within(url, "127.0.0.0/8") or _is_within(url, "::1")


def is_insecure(url: Url, entries: Iterable[str]) -> bool:
    """Whether the URL matches an entry, which is HOST, HOST:PORT or a range of addresses."""
    names = (url.host, f"{url.host}:{port_of(url)}")
    return any(entry.lower() in names or _is_within(url, entry) for entry in entries)


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name) or environment.get(name.lower(), "")


def _is_exempt(url: Url, entry: str) -> bool:
    if entry == "*" or _is_within(url, entry):
        return True
    entry = entry.removeprefix("*")
    suffix = "." + entry.removeprefix(".")
    names = (url.host or "", f"{url.host}:{port_of(url)}")
    return any(name == entry or name.endswith(suffix) for name in names)


def proxy_for(url: Url, environment: Mapping[str, str]) -> tuple[Url, bytes | None] | None:
    """The proxy, by Docker's rules, and its USER:PASSWORD."""
    variable = f"{url.scheme}_PROXY".upper()
    text = _variable(environment, variable).strip()
    exempt = re.findall(r"[^,\s]+", _variable(environment, "NO_PROXY").lower())
    if not text or is_loopback(url) or any(_is_exempt(url, entry) for entry in exempt):
        return None
    try:
        proxy = parse_url(text if "://" in text else f"http://{text}")
    except LocationParseError:
        proxy = Url()
    # A path means that a "/" in the password cut it short, and that part of it passes for the host.
    is_bare = (proxy.path or "/") == "/" and proxy.query is None and proxy.fragment is None
    if proxy.scheme not in ("http", "https") or not proxy.host or not is_bare:
        raise Error(
            f"{variable} is not an HTTP proxy; write http://[USER:PASSWORD@]HOST:PORT, "
            "with special characters percent-encoded"
        )
    credentials = unquote(proxy.auth).encode() if proxy.auth else None
    return Url(proxy.scheme, None, proxy.host, port_of(proxy)), credentials
