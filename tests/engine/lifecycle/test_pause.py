"""Paused containers stand still, keep their GPUs, and end whenever a running one would."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from asynccontainer import Error
from asynccontainer.engine.operations.pause import frozen
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec.execs import parse_exec
from tests.engine.queueing.jobs import SLEEP, job, until
from tests.support.gate import Watched
from tests.support.needs import IS_ROOT
from tests.support.site import first_output, init_of, launch, output, sh

pytestmark = pytest.mark.skipif(not IS_ROOT, reason="needs root: a freezer is part of a cgroup")

SAVES = f"trap 'echo saved; exit 0' TERM; echo up; {SLEEP}"


def is_frozen(status):
    """The kernel's word on every process of the container."""
    init = init_of(status)
    return all(_is_frozen(each.pid) for each in [init, *init.children(recursive=True)])


def _is_frozen(pid):
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        v1 = Path(f"/sys/fs/cgroup/{controllers}{path}/freezer.state")
        v2 = Path(f"/sys/fs/cgroup{path}/cgroup.events")
        if controllers and v1.exists() and v1.read_text() == "FROZEN\n":
            return True
        if not controllers and v2.exists() and "frozen 1" in v2.read_text():
            return True
    return False


async def paused(engine, **fields):
    status = await launch(engine, job(2, SAVES, **fields))
    await first_output(engine, status.id)
    status = await engine.pause(status.id)
    assert (status.state, is_frozen(status)) == ("paused", True)
    return status


async def test_a_paused_container_keeps_its_gpus_and_refuses_commands(engine):
    held = await paused(engine)
    assert (await launch(engine, job(1))).state == "queued"
    with pytest.raises(Error, match="is paused; unpause it first"):
        await engine.exec(held.id, parse_exec({"command": "true"}))
    with pytest.raises(Error, match="is paused; unpause it first"):
        await engine.kill(held.id, signal.SIGUSR1)
    assert (await engine.pause(held.id)).gpus == held.gpus
    assert (await engine.top(held.id))[0].pid == held.pid
    assert (await engine.stats(held.id)).pids >= 2
    (await engine.files(held.id)).close()

    assert (await engine.unpause(held.id)).state == "running"
    assert not is_frozen(held)
    events = [each.state async for each in engine.events(0, follow=False) if each.id == held.id]
    assert events[-3:] == ["running", "paused", "running"]


async def test_every_way_to_end_a_container_ends_a_paused_one_and_frees_its_gpus(engine):
    async def lose_supervisor(id):
        os.kill(init_of(await engine.status(id)).ppid(), signal.SIGKILL)

    for end, expected in [
        (lambda id: engine.stop(id, 600), ("stopped", 0)),
        (lambda id: engine.kill(id, signal.SIGTERM), ("exited", 0)),
        (lambda id: engine.kill(id, signal.SIGKILL), ("signaled", 137)),
        (lambda id: engine.update(id, {"timeout": 0.001}), ("timeout", 0)),
        (lambda id: engine.remove(id, force=True), ("stopped", 137)),
        (lose_supervisor, ("lost", None)),
    ]:
        held = await paused(engine)
        waiting = asyncio.create_task(engine.wait(held.id))
        await engine.status(held.id)
        await asyncio.sleep(0)
        await end(held.id)
        final = await waiting
        assert (final.reason, final.exit_code) == expected
        assert [gpu.containers for gpu in await engine.gpus()] == [[], []]


async def test_a_paused_container_is_preempted_and_restarted_unpaused(engine):
    victim = await paused(engine, preemptible=True, stop_grace=600)
    urgent = await launch(engine, job(2, "true", priority=1))
    assert (await engine.wait(urgent.id)).exit_code == 0
    await until(engine, victim.id, "running", preemptions=1)
    await engine.pause(victim.id)
    again = await engine.restart(victim.id, 0, id=new_id())
    assert (again.state, is_frozen(again)) == ("running", False)
    await engine.stop(victim.id, 0)
    assert (await output(engine, victim.id)).startswith(b"up\nsaved\n")


def test_a_pause_outlasts_the_agent_but_not_the_timeout(rig):
    rig.start()
    held = rig.launch(sh(SAVES), gpus=2)
    next(rig.client.logs(held["id"], follow=True))
    assert rig.site.cli("pause", held["id"]).returncode == 0
    rig.kill()
    assert is_frozen(held)
    rig.start()
    assert rig.site.cli("ps", "-q", "-f", "state=paused").stdout == f"{held['id']}\n"
    assert (is_frozen(held), rig.holders()) == (True, [held["id"]] * 2)
    states = [each["state"] for each in rig.client.events(0, follow=False)]
    assert states[-2:] == ["running", "paused"]

    supervisor = psutil.Process(init_of(held).ppid())
    watched = Watched(supervisor.pid)
    supervisor.suspend()  # So that the timeout passes only once the agent has gone.
    rig.client.call("update", ref=held["id"], changes={"timeout": 0.001})
    rig.kill()
    supervisor.resume()
    watched.wait()
    rig.start()
    assert (rig.wait(held)["reason"], rig.output(held)) == ("timeout", b"up\nsaved\n")
    assert rig.holders() == []


async def test_a_block_freezes_a_container_and_leaves_its_state(engine):
    status = await launch(engine, job(0))
    container = engine.engine.index.get(status.id)
    async with frozen(container) as is_still:
        async with frozen(container):
            pass
        assert (is_still, is_frozen(status), container.state) == (True, True, "running")
        await engine.pause(status.id)
        await engine.unpause(status.id)
        assert is_frozen(status)
    assert not is_frozen(status)
    async with frozen(container):
        await engine.pause(status.id)
    assert is_frozen(status)
    await engine.stop(status.id, 0)
    async with frozen(container) as is_still:
        assert not is_still


DIES_IN_A_BLOCK = """
import asyncio, os, sys
from asynccontainer.engine.engine import open_engine
from asynccontainer.engine.operations.pause import frozen
from asynccontainer.settings import Settings, sources

async def main():
    async with open_engine(Settings.parse(sources.gather({}))) as engine:
        async with frozen(engine.index.get(sys.argv[1])) as is_frozen:
            os._exit(0 if is_frozen else 1)

asyncio.run(main())
"""


def test_an_engine_that_dies_in_a_block_leaves_nothing_frozen(rig, gate):
    rig.start()
    status = rig.launch(gate.spec("hold end", "end"))
    supervisor = rig.supervisor(status)
    rig.kill()
    command = [sys.executable, "-c", DIES_IN_A_BLOCK, status["id"]]
    subprocess.run(command, env=rig.site.env, check=True)
    gate.open("end")
    supervisor.wait()
