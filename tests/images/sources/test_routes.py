"""Schemes, redirects, proxies and mirrors."""

import base64
import shutil
import ssl
from dataclasses import replace

import pytest
from urllib3.util import parse_url

from asynccontainer.images.sources.hosts import proxy_for
from tests.images.sources.samples import Sample, failure_of, layers_of, sha256
from tests.images.sources.scripted import Reply
from tests.support.registry import make_certificate, write_login


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "r.test", "registry-1.docker.io")


@pytest.fixture
def secure(serve, sample, ca):
    return serve(sample, certificates=ca.parent)


def test_plain_http_needs_a_setting_beyond_loopback(server, sample):
    address = f"r.test:{server.port}"
    assert "does not speak TLS" in failure_of(f"{address}/app:v1", insecure=["r.test:1", "test"])
    assert server.requests == []
    for entry in (address, "r.test"):
        assert layers_of(f"{address}/app:v1", insecure=[entry]) == sample.layers
    assert layers_of(f"localhost:{server.port}/app:v1") == sample.layers


def test_a_certificate_must_be_for_the_host(secure, sample, ca):
    assert layers_of(f"r.test:{secure.port}/app:v1", ca_file=str(ca)) == sample.layers
    assert "mismatch" in failure_of(f"other.test:{secure.port}/app:v1", ca_file=str(ca))


def test_a_client_certificate_is_presented(secure, sample, ca, user, tmp_path):
    secure.tls.verify_mode = ssl.CERT_REQUIRED
    secure.tls.load_verify_locations(ca)
    address = f"r.test:{secure.port}"
    (directory := tmp_path / ".config/containers/certs.d" / address).mkdir(parents=True)
    shutil.copy(ca, directory)
    assert address in failure_of(f"{address}/app:v1", environment=user)
    shutil.copy(ca.parent / "server.crt", directory / "client.cert")
    shutil.copy(ca.parent / "server.key", directory / "client.key")
    assert layers_of(f"{address}/app:v1", environment=user) == sample.layers


@pytest.mark.parametrize("header", ["Location", "WWW-Authenticate"])
def test_tls_is_not_left_for_plain_http(secure, server, ca, header):
    url = f"http://plain.test:{server.port}/"
    replies = {"Location": (307, url), "WWW-Authenticate": (401, f'Bearer realm="{url}"')}
    secure.script = lambda _: Reply(replies[header][0], headers={header: replies[header][1]})
    assert "over plain HTTP" in failure_of(f"r.test:{secure.port}/app:v1", ca_file=str(ca))
    assert server.requests == []


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("/again", "redirects over 10 times"),
        ("file:///nothing", "not an HTTP URL"),
        ("http://[", "not an HTTP URL"),
        ("http://a.test:99999/", "not an HTTP URL"),
    ],
)
def test_a_bad_redirect_is_refused(server, location, words):
    server.script = lambda _: Reply(302, headers={"Location": location})
    assert words in failure_of(server.image)


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_short_name_goes_to_docker_hub_through_the_proxy(serve, secure, sample, ca, has_tls):
    proxy = serve(None, lambda _: Reply(tunnel=secure.port), ca.parent if has_tls else None)
    environment = {"https_proxy": proxy.url.replace("//", "//me:p%40ss@")}
    assert layers_of("debian:v1", environment=environment, ca_file=str(ca)) == sample.layers
    assert {request.path for request in proxy.requests} == {"registry-1.docker.io:443"}
    credentials = proxy.requests[0].headers["Proxy-Authorization"]
    assert base64.b64decode(credentials.removeprefix("Basic ")) == b"me:p@ss"
    assert secure.requests[0].path == "/v2/library/debian/manifests/v1"
    assert not any("Proxy-Authorization" in request.headers for request in secure.requests)


def test_an_insecure_registry_needs_no_tunnel(server, sample):
    server.script = lambda request: request.method == "CONNECT" and Reply(403)
    environment = {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url}
    assert layers_of("r.test/app:v1", environment=environment, insecure=["r.test"]) == sample.layers


def test_plain_http_has_its_own_proxy(server, sample):
    access = {"mirrors": {"r.test": ["http://m.test"]}, "environment": {"HTTP_PROXY": server.url}}
    assert layers_of("r.test/app:v1", **access) == sample.layers
    assert server.requests[0].path == "http://m.test/v2/app/manifests/v1"


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("http://me:hush@{}", "the proxy answered 407"),
        ("socks5://me:hush@{}", "HTTPS_PROXY is not an HTTP proxy"),
        ("http://me:hush/x@{}", "HTTPS_PROXY is not an HTTP proxy"),
        ("http://hush:12/x@{}", "HTTPS_PROXY is not an HTTP proxy"),
    ],
)
def test_a_proxys_password_is_never_repeated(server, form, words):
    server.script = lambda _: Reply(407)
    message = failure_of("r.test/app", environment={"HTTPS_PROXY": form.format(server.address)})
    assert words in message
    assert "hush" not in message


def test_this_process_lends_no_proxy(secure, server, sample, ca, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, server.url)
    assert layers_of(f"r.test:{secure.port}/app:v1", ca_file=str(ca)) == sample.layers
    assert server.requests == []


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        *((host, "", True) for host in ("localhost", "127.0.0.9:5000", "[::1]")),
        *(("a.b.test", text, True) for text in ("*", "b.test", ".b.test", "*.b.test", "x, B.test")),
        ("a.test", "a.test:443", True),
        ("a.test", "a.test:5000", False),
        ("ab.test", "b.test", False),
        ("b.test", ".b.test", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.8", False),
    ],
)
def test_no_proxy(host, no_proxy, is_direct):
    environment = {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": no_proxy}
    assert (proxy_for(parse_url(f"https://{host}"), environment) is None) == is_direct


@pytest.mark.parametrize(("suffix", "prefix"), [("", ""), ("/v2/", ""), ("/hub/", "hub/")])
def test_a_mirror_stands_in_for_docker_hub(server, sample, suffix, prefix):
    mirrors = {"index.docker.io": [server.url + suffix]}
    assert layers_of("debian:v1", mirrors=mirrors) == sample.layers
    assert server.requests[0].path == f"/v2/{prefix}library/debian/manifests/v1"


@pytest.mark.parametrize("fault", [Reply(404), Reply(503), Reply(body=b"{}"), Reply(cut=-1)])
def test_a_failing_mirror_is_passed_over(server, serve, sample, fault):
    mirror = serve(script=lambda _: fault)
    assert layers_of(server.image, mirrors={server.address: [mirror.address]}) == sample.layers
    assert mirror.asked("/manifests/")
    assert not mirror.asked("/blobs/")


def test_the_registry_finishes_a_blob_that_its_mirror_began(serve):
    sample = Sample(1)
    server, mirror, digest = serve(sample), serve(sample), sha256(sample.layers[0])

    def script(request):
        cut = Reply(500) if request.headers["Range"] else replace(mirror.usual(request), cut=999)
        return digest in request.path and cut

    mirror.script = script
    assert layers_of(server.image, mirrors={server.address: [mirror.url]}) == sample.layers
    assert [request.headers["Range"] for request in server.requests] == ["bytes=999-"]


def test_a_mirror_never_gets_the_registrys_credentials(server, serve, user, tmp_path):
    mirror = serve(script=lambda _: Reply(401, headers={"WWW-Authenticate": "Basic"}))
    write_login(tmp_path / ".docker/config.json", server.address)
    mirrors = {server.address: [mirror.url]}
    message = failure_of(f"{server.address}/app:v9", environment=user, mirrors=mirrors)
    assert message.startswith('the tag "v9" is not found')
    assert f"mirrors failed too: access to {mirror.address}/app is refused" in message
    assert [request.headers["Authorization"] for request in mirror.requests] == [None]
