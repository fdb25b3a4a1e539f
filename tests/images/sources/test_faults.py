"""Busy, silent and broken registries."""

import json
import socket
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from asynccontainer.images.sources.retries import ATTEMPTS, retry_after
from tests.images.sources.samples import Sample, failure_of, layers_of, sha256
from tests.images.sources.scripted import Reply, complaint


@pytest.fixture
def sample():
    return Sample(1, size=3_000_000)


def on_layer(server, script):
    """Pass the usual reply for the layer through `script`, with the number of the try."""
    digest = sha256(server.sample.layers[0])

    def answer(request):
        if digest in request.path:
            return script(server.usual(request), len(server.asked(digest)))
        return None

    server.script = answer
    return lambda: [request.headers["Range"] for request in server.asked(digest)]


@pytest.mark.parametrize(
    "fault", [*map(Reply, (408, 429, 500, 502, 503)), Reply(cut=-1), Reply(cut=-1, how="reset")]
)
def test_every_request_is_tried_again(server, sample, fault):
    server.script = lambda request: len(server.asked(request.path)) <= 2 and fault
    assert layers_of(server.image) == sample.layers


def test_a_registry_that_stays_down_is_given_up(server):
    server.script = lambda _: Reply(503)
    assert f"failed with status 503 (tried {ATTEMPTS} times)" in failure_of(server.image)
    assert len(server.requests) == ATTEMPTS


def test_retry_after_is_obeyed(server, sample):
    times = []

    def script(reply, count):
        times.append(time.monotonic())
        return Reply(429, headers={"Retry-After": "1"}) if count == 1 else reply

    on_layer(server, script)
    assert layers_of(server.image) == sample.layers
    assert times[1] - times[0] >= 1


def test_a_long_wait_is_reported_at_once(server):
    server.script = lambda _: Reply(429, headers={"Retry-After": "3600"})
    assert "limits the rate of pulls (429), and asks to wait 3600 s" in failure_of(server.image)
    assert len(server.requests) == 1


def test_retry_after_may_be_a_date_or_nonsense():
    assert retry_after(formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=60)
    for header in ("", "soon", "-5", "nan", "9" * 5000, "Thu, 01 Jan 1970 00:00:00 GMT"):
        assert retry_after(header) == 0


def test_a_cut_blob_resumes_for_as_long_as_it_advances(server, sample):
    ranges = on_layer(server, lambda reply, _: replace(reply, cut=300_000))
    assert layers_of(server.image) == sample.layers
    assert ranges() == [None, *(f"bytes={n * 300_000}-" for n in range(1, 11))]


def test_a_blob_resumes_after_a_stall(server, sample):
    stall = {"cut": 1_500_000, "how": "stall"}
    ranges = on_layer(server, lambda reply, count: replace(reply, **stall) if count == 1 else reply)
    assert layers_of(server.image, silence=1) == sample.layers
    assert ranges()[-1].startswith("bytes=1")


def test_a_blob_without_a_length_resumes_too(server, sample):
    def script(reply, _):
        return replace(reply, cut=2_000_000, headers=reply.headers | {"Content-Length": None})

    ranges = on_layer(server, script)
    assert layers_of(server.image) == sample.layers
    assert ranges() == [None, "bytes=2000000-"]


@pytest.mark.parametrize("kind", ["ignored", "refused", "too early", "too late"])
def test_a_server_that_mishandles_ranges_still_gives_the_blob(server, sample, kind):
    [layer] = sample.layers

    def part(start):
        return Reply(206, layer[start:], {"Content-Range": f"bytes {start}-{len(layer) - 1}/*"})

    second = {"ignored": Reply(body=layer), "refused": Reply(416)}
    second |= {"too early": part(7), "too late": part(2_000_000)}
    first = Reply(body=layer, cut=1_234_567)
    on_layer(server, lambda reply, count: {1: first, 2: second[kind]}.get(count, reply))
    assert layers_of(server.image) == sample.layers


def test_a_blob_that_never_advances_is_given_up(server, sample):
    on_layer(server, lambda *_: Reply(body=sample.layers[0], cut=1000))
    assert f"broke: its answer was cut short or is not HTTP (tried {ATTEMPTS}" in failure_of(
        server.image
    )


@pytest.mark.parametrize("cut", [-1, 5])
def test_silence_has_a_deadline(server, cut):
    server.script = lambda request: replace(server.usual(request), cut=cut, how="stall")
    message = failure_of(server.image, silence=0.2)
    assert message == f"{server.address} said nothing for 0.2 s (tried 2 times)"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: Reply(body=data[::-1]), "wrong digest"),
        (lambda data: Reply(body=data[:-1]), "wrong size"),
        (lambda data: Reply(body=data + b"x"), "but has more"),
        (lambda _: complaint(404, "BLOB_UNKNOWN"), "lacks the blob"),
        (lambda _: complaint(451, "X", "no\x1b[2J"), 'status 451 ("no\\u001b[2J")'),
    ],
)
def test_a_wrong_blob_is_refused_at_once(server, change, words):
    ranges = on_layer(server, lambda reply, _: change(reply.body))
    assert words in failure_of(server.image)
    assert len(ranges()) == 1


def test_content_encoding_is_not_undone(server, sample):
    on_layer(server, lambda reply, _: replace(reply, headers={"Content-Encoding": "gzip"}))
    assert layers_of(server.image) == sample.layers


def test_a_manifest_must_match_its_digest(server, sample):
    digest = sample.top["digest"]
    other = json.dumps(sample.manifest, indent=1).encode()
    server.script = lambda _: Reply(body=other, headers={"Docker-Content-Digest": digest})
    assert f"expected {digest}, got {sha256(other)}" in failure_of(server.image)
    server.script = lambda _: Reply(body=other, headers={"Docker-Content-Digest": sha256(other)})
    assert f"expected {digest}" in failure_of(f"{server.image}@{digest}")


def test_an_endless_manifest_is_not_read_to_its_end(server):
    endless = {"Content-Length": 1 << 40}
    server.script = lambda _: Reply(200, b" " * (5 << 20), endless, cut=5 << 20, how="stall")
    assert "manifest over the limit of 4 MiB" in failure_of(server.image)


def test_a_web_page_is_not_a_registry(server):
    server.script = lambda _: Reply(body=b"<html>")
    assert "is not a registry" in failure_of(server.image)


def test_an_unknown_repository_is_named(server):
    server.script = lambda _: complaint(404, "NAME_UNKNOWN")
    assert 'the repository "team/app" is not found' in failure_of(server.image)


def test_a_closed_port_is_reported_without_further_attempts():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        message = failure_of(f"{address}/app", backoff=1000)
    assert message == f"cannot reach {address}: Connection refused"
