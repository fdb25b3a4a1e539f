"""The socket, as a client that is broken, rude or foreign meets it."""

import json
import os
import random
import resource
import signal
import socket
import struct
from contextlib import ExitStack, suppress

import psutil
import pytest

from asynccontainer.client.blocking import Client
from asynccontainer.errors import NotFoundError
from asynccontainer.protocol import frames as protocol
from asynccontainer.protocol.frames import ACCEPTED, ERROR, OUTPUT, REQUEST, RESULT
from tests.support.agents import dial
from tests.support.site import sh

ID = "0123456789ab"


@pytest.fixture
def agent(site):
    return site.start_agent()


@pytest.fixture
def client(site, agent):
    return Client({"state_dir": str(site.state_dir)})


def request(method, settings=None, **params):
    body = {"method": method, "params": params, "settings": settings or {}}
    return protocol.json_frame(REQUEST, body)


def answer(connection, data):
    """Every frame up to the end of the connection."""
    decoder = protocol.Decoder(protocol.MAX_REPLY)
    with connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        with suppress(ConnectionResetError):
            while received := connection.recv(1 << 16):
                decoder.feed(received)
    frames = iter(decoder.take, None)
    return [(kind, body if kind == OUTPUT else json.loads(body)) for kind, body in frames]


RUBBISH = [
    (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
    (random.Random(1).randbytes(1 << 20), "does not speak"),
    (struct.pack("!2sBBI", b"AC", 9, REQUEST, 0), "versions 9 and 1"),
    (struct.pack("!2sBBI", b"AC", 1, REQUEST, 1 << 31), "over the limit"),
    (protocol.json_frame(RESULT, {}), "request frame"),
    (protocol.frame(REQUEST, b"\xff{"), "valid JSON"),
    (protocol.frame(REQUEST, b"[" * 100_000), "valid JSON"),
    (protocol.json_frame(REQUEST, []), "bad request"),
    (request("__init__"), "no method"),
    (request("\ud800\x1b"), "no method"),
    (request("status"), "ref"),
    (request("status", ref=5), "ref"),
    (request("status", ref="\ud800\0"), "container"),
    (request("containers", everything=True), "everything"),
    (request("containers", **{"\ud800": 1}), "bad request"),
    (request("containers", {"colour": "red"}), "unknown setting"),
    (request("containers", {"lease_dir": "a\0b"}), "settings"),
    (request("containers", {"lease_dir": "\ud800"}), "settings"),
    (request("submit", id=ID, file={"data": "", "base": "\0", "origin": "x"}), "base"),
    (request("containers", {"state_dir": "/elsewhere"}), "--state-dir"),
    (request("logs", ref=ID, offset=-1), "offset"),
    (request("stop", ref=ID, grace=float("nan")), "grace"),
    (request("kill", ref=ID, signal=1 << 70), "signal"),
    (request("submit", id="../../escape", spec=sh("true")), "id"),
    (request("submit", id=ID), "either"),
    (request("submit", id=ID, spec={"command": 5}), "command"),
    (request("submit", id=ID, spec=sh("true"), name="a/b"), "name"),
    (request("submit", id=ID, spec=sh("true"), lifetime="eternal"), "lifetime"),
    (request("submit", id=ID, file={"data": "é", "base": "/", "origin": "x"}), "Base64"),
]


def test_rubbish_gets_a_short_refusal_and_the_agent_stays_up(site, agent, client):
    for data, cause in RUBBISH:
        kind, error = answer(dial(site), data)[-1]
        assert kind == ERROR
        assert cause in error["message"]
        assert "the agent failed" not in error["message"]
        assert error["message"].count("\n") <= 1
    assert client.call("containers", all=True) == []
    assert agent.poll() is None


def test_clients_that_stall_or_vanish_hold_nobody_up_and_leave_nothing(site, agent, client):
    client.call("submit", id=ID, spec=sh("head -c 20000000 /dev/zero; echo; exec sleep 600"))
    assert any(data.endswith(b"\n") for _, data in client.logs(ID, follow=True))
    process = psutil.Process(agent.pid)
    descriptors, memory = process.num_fds(), process.memory_info().rss

    stalls = [b"", b"AC", request("attach", ref=ID), request("wait", ref=ID)]
    with ExitStack() as stack:
        for data in stalls * 25:
            stack.enter_context(dial(site)).sendall(data)
        assert sum(len(data) for _, data in client.logs(ID)) == 20_000_001
        assert process.memory_info().rss - memory < 100 << 20  # Not 20 MB for each.
    while process.num_fds() > descriptors + 1:  # The spare's line may have come since.
        assert client.call("status", ref=ID)["state"] == "running"


def test_an_agent_that_ran_out_of_descriptors_answers_again(site, agent, client):
    limit = psutil.Process(agent.pid).num_fds() + 5
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(dial(site))
        last = dial(site)
        while psutil.Process(agent.pid).num_fds() < limit:
            os.sched_yield()
    assert answer(last, request("containers"))[-1] == (RESULT, [])
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)


def test_a_repeated_request_means_the_same_container(site, client):
    for _ in range(2):
        client.call("submit", id=ID, spec=sh("echo once; exit 3"), name="job")
    frames = answer(dial(site), request("attach", ref="job"))
    assert frames[0] == (ACCEPTED, {"ref": ID})
    assert frames[-1][1]["exit_code"] == 3
    assert list(client.logs("job")) == [("stdout", b"once\n")]
    assert len(client.call("containers", all=True)) == 1


def test_following_from_the_end_says_at_once_where_to_resume(site, client):
    client.call("submit", id=ID, spec=sh("trap 'echo new' HUP; echo old; sleep 600 & wait"))
    next(client.logs(ID, follow=True))
    decoder, frames = protocol.Decoder(protocol.MAX_REPLY), {}
    with dial(site) as connection:
        connection.sendall(request("logs", ref=ID, follow=True, tail=0))
        while OUTPUT not in frames:
            decoder.feed(connection.recv(1 << 16))
            frames.update(iter(decoder.take, None))
    _, data, _, offset, _ = protocol.read_output(frames[OUTPUT])
    assert data == b""

    client.call("kill", ref=ID, signal=signal.SIGHUP)
    resumed = answer(dial(site), request("logs", ref=ID, follow=True, offset=offset))
    output = [protocol.read_output(body)[1] for kind, body in resumed if kind == OUTPUT]
    assert output == [b"new\n"]
    assert list(client.logs(ID, follow=True, tail=1)) == [("stdout", b"new\n")]


def test_attach_gives_the_final_status_of_a_container_that_is_removed_under_it(client):
    client.call("submit", id=ID, spec=sh("echo up; sleep 600"))
    items = client.attach(ID)
    assert ("stdout", b"up\n") in items
    client.call("remove", ref=ID, force=True)
    assert list(items)[-1][1]["exit_code"] == 137


@pytest.mark.needs_root("it connects as another user")
def test_another_user_is_refused_even_if_the_socket_is_opened_to_all(site, agent):
    path = site.state_dir / "agent.sock"
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o666)
    node, connection = os.open(path, os.O_PATH), socket.socket(socket.AF_UNIX)
    if not (child := os.fork()):
        try:
            os.setuid(65534)
            connection.connect(f"/proc/self/fd/{node}")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(node)
    [(kind, error)] = answer(connection, request("shutdown"))
    assert (kind, "only root and its owner" in error["message"]) == (ERROR, True)


def test_a_resubmission_brings_back_no_removed_container(site):
    client = Client(site.settings)
    with pytest.raises(NotFoundError):
        client.call("resubmit", id=ID, spec={"command": "true"})
    assert client.call("containers", all=True) == []
