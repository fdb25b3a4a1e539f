"""HTTP for one registry and the hosts that it refers to.

A message names a host and never a URL, whose query may be a signature. For the same reason it
never repeats the HTTP library's text.
"""

import base64
import codecs
import http.client
import re
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self
from urllib.parse import urljoin

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError, ProxyError
from urllib3.util import Url, parse_url

from asynccontainer.errors import Error
from asynccontainer.images.sources import hosts
from asynccontainer.images.sources.certificates import tls_context
from asynccontainer.images.sources.model import Access
from asynccontainer.images.sources.retries import Silence, Transient, Unreachable, retry_after
from asynccontainer.images.sources.rights import look_as
from asynccontainer.spec.problems import show

MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_IDLE_CONNECTIONS = 16
_SMALL_READ = 1 << 16
# A registry may copy a whole blob before it answers an upload.
_UPLOAD_PATIENCE = 20

# A request's body. A function gives it in pieces, afresh for each time that it is sent.
Body = bytes | Callable[[], Iterable[bytes]] | None

# Certificates go unchecked only where a setting asks for it.
urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
# The codec is loaded now, since a member may be unable to read our code.
codecs.lookup("idna")


def basic(credentials: bytes) -> str:
    """The Authorization header for USER:PASSWORD."""
    return f"Basic {base64.b64encode(credentials).decode()}"


def same_origin(one: Url, other: Url) -> bool:
    """Whether two URLs have the same scheme, host and port."""
    same_port = hosts.port_of(one) == hosts.port_of(other)
    return (one.scheme, one.host) == (other.scheme, other.host) and same_port


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        nested = (part for part in error.args if isinstance(part, BaseException))
        error = next(nested, error.__cause__)


@contextmanager
def _explained(url: Url, proxy: Url | None, silence: float) -> Iterator[None]:
    try:
        yield
    except (HTTPError, http.client.HTTPException, OSError, ValueError) as error:
        peer = url.netloc or ""
        if proxy:
            peer += f" (through the proxy {proxy.netloc})"
        raise _explain(list(_causes(error)), peer, silence) from None


def _tunnel_status(error: BaseException) -> int | None:
    """The status with which a proxy refused a tunnel. `http.client` gives it only as text."""
    found = re.match(r"Tunnel connection failed: (\d+)", str(error))
    return int(found[1]) if found else None


def _explain(causes: list[BaseException], peer: str, silence: float) -> Error:
    root = causes[-1]
    if isinstance(root, ssl.SSLCertVerificationError):
        return Error(
            f"the certificate of {peer} is not trusted: {root.verify_message}\n"
            "If a private authority signed it, give that authority's file with --registry-ca."
        )
    if isinstance(root, TimeoutError):
        return Silence(f"{peer} said nothing for {silence:g} s")
    if isinstance(root, ssl.SSLError) and root.reason in (
        "WRONG_VERSION_NUMBER",
        "RECORD_LAYER_FAILURE",
    ):
        return Unreachable(
            f"{peer} does not speak TLS\nTo use plain HTTP, name it in --insecure-registries."
        )
    if status := _tunnel_status(root):
        kind = Transient if status >= 500 else Unreachable
        remedy = "\nCheck the credentials in HTTPS_PROXY." if status == 407 else ""
        return kind(f"cannot reach {peer}: the proxy answered {status}{remedy}")
    if isinstance(root, ssl.SSLError):
        detail = f"TLS failed with {root.reason or type(root).__name__}"
    else:
        detail = getattr(root, "strerror", None) or "its answer was cut short or is not HTTP"
    if any(isinstance(cause, NewConnectionError | ProxyError) for cause in causes):
        return Unreachable(f"cannot reach {peer}: {detail}")
    return Transient(f"the connection to {peer} broke: {detail}")


class Response:
    """An answer whose body is yet to be read. `url` is where it came from, after redirects."""

    def __init__(self, raw: urllib3.BaseHTTPResponse, url: Url, silence: float) -> None:
        self.status, self.headers, self.url = raw.status, raw.headers, url
        self.length = raw.length_remaining
        self._raw = raw
        self._silence = silence

    def chunks(self, size: int = _SMALL_READ) -> Iterator[bytes]:
        """The body, as it arrives."""
        with _explained(self.url, None, self._silence):
            while chunk := self._raw.read(size):
                yield chunk

    def body(self, limit: int) -> bytes:
        """The whole body, or enough of it to show that it is over the limit."""
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
            if len(data) > limit:
                break
        return bytes(data)

    @property
    def is_busy(self) -> bool:
        """Whether the status says that a later attempt may succeed."""
        return self.status in (408, 429) or self.status >= 500

    def raise_if_busy(self) -> None:
        """Raise `Transient` if a later attempt may succeed."""
        wait = retry_after(self.headers.get("Retry-After", ""))
        if self.status == 429:
            raise Transient(
                f"{self.url.netloc} limits the rate of pulls (429)\n"
                "Try later, log in for a higher limit, or use --registry-mirrors.",
                wait,
            )
        if self.is_busy:
            raise Transient(f"{self.url.netloc} failed with status {self.status}", wait)

    def close(self) -> None:
        """Give the connection back."""
        # A short body is read so that its connection can serve again.
        left = self._raw.length_remaining
        if self.status >= 300 and left is not None and left < _SMALL_READ:
            self._raw.drain_conn()
        self._raw.close()
        self._raw.release_conn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Transport:
    """A thread-safe HTTP client with one caller's proxies, certificates and rights."""

    def __init__(self, registry: str, access: Access) -> None:
        self._registry = registry
        self._access = access
        self._lock = threading.Lock()
        self._contexts: dict[bool, ssl.SSLContext] = {}
        self._pools: dict[tuple[object, ...], urllib3.PoolManager] = {}

    def close(self) -> None:
        """Close its connections."""
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def request(
        self,
        url: Url,
        headers: Mapping[str, str],
        form: bytes | None = None,
        method: str = "GET",
        body: Body = None,
    ) -> Response:
        """Send a request, or POST a form. Credentials never follow a redirect to another host."""
        first = url
        for _ in range(MAX_REDIRECTS + 1):
            response = self._send(method if form is None else "POST", url, headers, form or body)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.close()
            url = self.follow(url, response.headers["Location"])
            if not same_origin(url, first):
                headers = {name: text for name, text in headers.items() if name != "Authorization"}
                form = None
        raise Error(f"{first.netloc} redirects over {MAX_REDIRECTS} times")

    def follow(self, start: Url, location: str) -> Url:
        """The place that a server refers to, if it is safe to go there."""
        try:
            url = parse_url(urljoin(start.url, location))
        except ValueError:
            url = Url()
        if url.scheme not in ("http", "https") or not url.host or not url.host.isprintable():
            raise Error(f"{start.netloc} refers to an address that is not an HTTP URL")
        if (start.scheme, url.scheme) == ("https", "http") and not self.may_be_plain(url):
            raise Error(
                f"{start.netloc} refers to {show(url.netloc)} over plain HTTP\n"
                "To allow that, name it in --insecure-registries."
            )
        return url._replace(auth=None, fragment=None)

    def may_be_plain(self, url: Url) -> bool:
        """Whether plain HTTP is allowed for this server."""
        return hosts.is_loopback(url) or hosts.is_insecure(url, self._access.insecure)

    def _send(self, method: str, url: Url, headers: Mapping[str, str], body: Body) -> Response:
        proxy, credentials = hosts.proxy_for(url, self._access.environment) or (None, None)
        pool = self._pool(url, proxy, credentials)
        silence = self._access.silence
        patience = _UPLOAD_PATIENCE if method in ("PATCH", "PUT") else 1
        send = partial(
            pool.urlopen,
            method,
            url.url,
            body=body() if callable(body) else body,
            headers={"User-Agent": "asynccontainer", **headers},
            timeout=urllib3.Timeout(connect=silence, read=silence * patience),
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        with _explained(url, proxy, silence):
            # Firewall and routing rules go by the file-system ids of the thread that made a socket.
            raw = look_as(self._access.principal, send)
        return Response(raw, url, silence)

    def _pool(self, url: Url, proxy: Url | None, credentials: bytes | None) -> urllib3.PoolManager:
        verify = not hosts.is_insecure(url, self._access.insecure)
        key = url.scheme, verify, proxy
        with self._lock:
            if key not in self._pools:
                options: dict[str, Any] = {
                    "maxsize": _IDLE_CONNECTIONS,
                    "ssl_context": self._context(verify) if url.scheme == "https" else None,
                    "cert_reqs": ssl.CERT_REQUIRED if verify else ssl.CERT_NONE,
                }
                if proxy:
                    self._pools[key] = urllib3.ProxyManager(
                        proxy.url,
                        proxy_headers={"Proxy-Authorization": basic(credentials)}
                        if credentials
                        else None,
                        proxy_ssl_context=self._context(True) if proxy.scheme == "https" else None,
                        **options,
                    )
                else:
                    self._pools[key] = urllib3.PoolManager(**options)
            return self._pools[key]

    def _context(self, verify: bool) -> ssl.SSLContext:
        if verify not in self._contexts:
            self._contexts[verify] = tls_context(self._registry, self._access, verify=verify)
        return self._contexts[verify]
