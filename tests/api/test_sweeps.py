"""Many calls at once: they all finish, and cancelling them starts none that was queued."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from asynccontainer import connect
from asynccontainer.client import asynchronous as budget
from tests.support.driver import make_driver

JOBS = 24
SLEEP = {"command": ["sleep", "600"], "resources": {"gpus": 1}}


@pytest.fixture
def two_gpus(site):
    site.settings["nvidia_driver_root"] = make_driver(site.path / "driver", 2).root


async def until_two_run_and_the_rest_wait(engine):
    wanted = ["queued"] * (JOBS - 2) + ["running"] * 2
    while sorted(status.state for status in await engine.list()) != wanted:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def count_admitted(engine):
    return sum([event.state == "preparing" async for event in engine.events(0, follow=False)])


async def use(engine, number):
    if number % 3 == 0:
        await engine.run(SLEEP)
    elif number % 3 == 1:
        await engine.run(SLEEP, stdin=b"input")
    else:
        async with engine.open(SLEEP) as box:
            await box.wait()


async def by_gather(engine):
    await asyncio.gather(*(use(engine, number) for number in range(JOBS)), return_exceptions=True)


async def by_task_group(engine):
    async with asyncio.TaskGroup() as group:
        for number in range(JOBS):
            group.create_task(use(engine, number))


@pytest.mark.parametrize("sweep", [by_gather, by_task_group])
async def test_cancelling_a_sweep_starts_none_that_was_queued(two_gpus, engine, sweep):
    task = asyncio.create_task(sweep(engine))
    await until_two_run_and_the_rest_wait(engine)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert (await count_admitted(engine), await engine.list(all=True)) == (2, [])


async def test_leaving_the_block_starts_none_that_was_queued(two_gpus, site, way_in):
    async with way_in(**site.settings) as engine:
        task = asyncio.create_task(by_gather(engine))
        await until_two_run_and_the_rest_wait(engine)
    await task
    async with way_in(**site.settings) as engine:
        assert (await count_admitted(engine), await engine.list(all=True)) == (2, [])


@pytest.mark.parametrize("method", ["stop", "kill", "remove"])
async def test_ending_containers_together_starts_none_that_was_queued(two_gpus, engine, method):
    boxes = [await engine.launch(SLEEP) for _ in range(JOBS)]
    options = {"force": True} if method == "remove" else {}
    await asyncio.gather(*(getattr(box, method)(**options) for box in boxes))
    assert {status.state for status in await engine.list()} <= {"running", "destroying"}
    assert await count_admitted(engine) == 2


SWEEP = """
import asyncio, resource, sys, asynccontainer

async def main(way_in, limit, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    async with getattr(asynccontainer, way_in)() as engine:
        expected = [f"{number}\\n".encode() for number in range(count)]
        runs = (engine.run({"command": ["cat"]}, stdin=text) for text in expected)
        assert [result.stdout for result in await asyncio.gather(*runs)] == expected
        async with engine.open({"command": ["sleep", "600"]}) as box:
            execs = (box.exec(["cat"], stdin=text) for text in expected)
            assert [result.stdout for result in await asyncio.gather(*execs)] == expected
            await box.write_file("/tmp/file", "text")
            reads = (box.read_file("/tmp/file") for _ in expected)
            assert await asyncio.gather(*reads) == [b"text"] * count

asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
"""


def test_more_calls_at_once_than_the_limit_on_open_files_all_finish(site, way_in):
    command = [sys.executable, "-c", SWEEP, way_in.__name__, "256", "280"]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


async def test_watches_without_a_connection_of_their_own_miss_nothing(site, gate, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_CONNECTIONS", 0)
    script = "echo one; echo two; hold first; echo three; hold last; head -c 3000000 /dev/zero"
    async with (
        connect(**site.settings) as engine,
        engine.open(gate.spec(script, "first", "last")) as box,
    ):
        whole, text = box.logs(follow=True), b""
        while text != b"one\ntwo\n":
            text += (await anext(whole)).data
        last_line = box.logs(follow=True, tail=1)
        assert (await anext(last_line)).data == b"two\n"
        await asyncio.to_thread(gate.open, "first")
        assert (await anext(whole)).data == (await anext(last_line)).data == b"three\n"
        await last_line.aclose()
        await asyncio.to_thread(gate.open, "last")
        assert b"".join([chunk.data async for chunk in whole]) == bytes(3_000_000)
        assert (await box.wait()).exit_code == 0
        assert [chunk async for chunk in box.logs(follow=True, tail=0)] == []


async def test_calls_say_once_that_they_wait_for_a_stopped_agent(site, caplog):
    agent = site.start_agent()
    async with connect(**site.settings) as engine:
        os.kill(agent.pid, signal.SIGSTOP)
        try:
            calls = asyncio.gather(engine.list(), engine.list())
            while not caplog.records:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            os.kill(agent.pid, signal.SIGCONT)
        assert await calls == [[], []]
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"kill -CONT {agent.pid}" in record.getMessage()
