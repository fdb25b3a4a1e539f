"""A burst of execs fills the connection to a supervisor, and nothing may be lost to that."""

import asyncio
import os
import subprocess
import sys

import anyio
import pytest

from asynccontainer.engine.backpressure import Backpressure
from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.runtime import protocol


@pytest.mark.anyio
async def test_watches_and_holds_arrive_once_a_full_connection_has_room():
    ours, theirs = protocol.pair()
    supervisor = Supervisor.greet(
        {"pid": os.getpid(), "version": protocol.VERSION}, ours, lambda: None
    )
    try:
        while supervisor.tell("filler"):
            pass
        holds = Backpressure([], lambda: None)
        holds.join("reader", None, 7, supervisor)
        holds.interrupt("reader", supervisor)
        supervisor.watch_output(5)
        heard = {}
        async with asyncio.timeout(5):
            while not {"hold", "watch"} <= heard.keys():
                await anyio.wait_readable(theirs)
                message = protocol.receive(theirs)
                heard[message["kind"]] = message
    finally:
        supervisor.close()
        theirs.close()
    assert (heard["hold"]["held"], heard["hold"]["firm"]) == (7, False)
    assert heard["watch"]["offset"] == 5


FLOOD = """
import os, resource
from asynccontainer.runtime import protocol
ours, theirs = protocol.pair()
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
if os.geteuid() == 0:  # Root is exempt.
    os.setuid(65534)
while protocol.send(ours, "filler", [0, 1, 2]):
    pass
"""


def test_too_many_descriptors_under_way_count_as_a_full_connection():
    done = subprocess.run([sys.executable, "-c", FLOOD], input="", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
