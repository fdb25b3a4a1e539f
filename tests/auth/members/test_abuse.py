"""alice misuses the shared socket. She is told which limit she has met, and bob is served."""

import json
import sys

import psutil
import pytest

from asynccontainer.agent.rate_limits import MOST_SILENT

PRELUDE = """
import json, os, resource, select, socket, struct, sys
from contextlib import suppress
from asynccontainer.protocol import frames as protocol

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
held = []

def dial(data=b""):
    held.append(connection := socket.socket(socket.AF_UNIX))
    connection.connect(os.environ["ASYNCCONTAINER_SOCKET"])
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection

def request(method, **params):
    return protocol.json_frame(protocol.REQUEST, {"method": method, "params": params})

def header(length, version=protocol.VERSION, kind=protocol.REQUEST):
    return struct.pack("!2sBBI", b"AC", version, kind, length)

def refusal(connection):
    '''The first frame's message, if it is an error.'''
    if head := connection.recv(8, socket.MSG_WAITALL):
        return json.loads(connection.recv(int.from_bytes(head[4:]))).get("message")

def report(value):
    print(json.dumps(value), flush=True)
    sys.stdin.read()
"""
FLOODS = {
    "128 connections that have sent no request": """
for _ in range(1000):
    dial()
report(next(filter(None, map(refusal, reversed(held)))))
""",
    "open connections": """
for _ in range(2100):
    dial(request("events", after=0))
report(refusal(held[-1]))
""",
    "8 MiB of open requests": """
for _ in range(12):
    dial(header(2 << 20) + bytes(1 << 20))
report(refusal(select.select(held, [], [])[0][0]))
""",
    "32 MiB of unread answers": """
while not (message := refusal(dial(request("logs", ref="loud")))):
    pass
report(message)
""",
}


def misuse(team, script):
    process = team.alice.start(sys.executable, "-c", PRELUDE + script)
    line = process.stdout.readline()
    assert line, process.stderr.read().decode()
    return process, json.loads(line)


@pytest.mark.parametrize("limit", FLOODS)
def test_a_flood_meets_its_limit_and_others_are_served(team, limit):
    agent = psutil.Process(team.serve().pid)
    if "unread" in limit:
        spec = team.spec_file({"command": "head -c 2000000 /dev/zero", "name": "loud"})
        assert team.alice.cli("launch", spec).returncode == 0
    descriptors, memory = agent.num_fds(), agent.memory_info().rss
    process, message = misuse(team, FLOODS[limit])
    assert f"{limit} for each user" in message
    assert team.bob.cli("ps").returncode == 0
    assert team.cli("ps").returncode == 0
    assert agent.memory_info().rss < memory + (200 << 20)
    if "no request" in limit:
        assert agent.num_fds() < descriptors + MOST_SILENT + 20
    process.communicate()
    # Her allowance comes back as the agent notices each closed connection.
    while (again := team.alice.cli("ps")).returncode:
        assert "for each user" in again.stderr


def test_broken_frames_are_refused_and_use_up_no_allowance(team):
    team.serve()
    script = """
frames = [
    b"GET / HTTP/1.1",
    header(2, version=9),
    header((2 << 20) + 1),
    header(2, kind=5) + b"{}",
    protocol.frame(1, b"{{"),
    protocol.frame(1, b"[]"),
    request("nothing"),
    request("submit", id="a" * 12, spec={"command": "true"}, member=None),
]
messages = [refusal(dial(each)) for each in frames]
for _ in range(150):
    assert "protocol" in refusal(dial(b"??"))
report([*messages, refusal(dial(request("containers")))])
"""
    *messages, last = misuse(team, script)[1]
    causes = (
        *("does not speak", "versions 9 and 1", "over the limit of 2097152", "request frame"),
        *("valid JSON", "bad request", "no method", "unknown field `member`"),
    )
    for cause, message in zip(causes, messages, strict=True):
        assert cause in message
    assert last is None


def test_a_program_with_many_calls_at_once_meets_no_refusal(team):
    team.serve()
    script = """
import asyncio, asynccontainer
async def main():
    async with asynccontainer.connect() as engine:
        print(len(await asyncio.gather(*(engine.list() for _ in range(250)))))
asyncio.run(main())
"""
    done = team.alice.python(script)
    assert (done.stdout, done.stderr) == ("250\n", "")
