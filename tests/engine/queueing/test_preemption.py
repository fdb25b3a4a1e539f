"""What becomes of a preemptible container when another request needs its GPUs."""

import asyncio
import signal

import pytest

from tests.engine.queueing.jobs import SLEEP, gated, job, states, until
from tests.support.site import first_output, launch, output

IGNORES_THE_SIGNAL = "trap '' TERM; echo ready; exec sleep 600"


async def victim_of(engine, spec, **fields):
    victim = await launch(engine, spec | {"preemptible": True} | fields)
    await first_output(engine, victim.id)
    return victim


async def test_a_victim_saves_its_work_and_goes_on_from_its_old_place(engine, gate):
    script = f"""
        if [ -e /saved ]; then cat /saved; mark victim; exit 7; fi
        trap 'hold saving; echo checkpoint > /saved; exit 0' TERM
        echo first; {SLEEP}
    """
    victim = await victim_of(engine, gated(gate, 2, script, "saving"), stop_grace=600)
    later = await launch(engine, gated(gate, 2, "mark later"))
    urgent = await launch(engine, job(2, name="urgent", priority=1))
    assert "preemptible containers are being stopped for it" in urgent.message
    await until(engine, victim.id, "running", message="being preempted for urgent")

    gate.open("saving")
    await until(engine, urgent.id, "running")
    waiting = await until(engine, victim.id, "queued")
    assert (waiting.preemptions, waiting.preempted_for, waiting.restarts) == (1, "urgent", 0)
    assert (waiting.gpus, waiting.reason, waiting.exit_code) == ([], None, None)

    await engine.stop(urgent.id)
    ended = await engine.wait(victim.id)
    assert (ended.reason, ended.exit_code, ended.message) == ("exited", 7, None)
    await engine.wait(later.id)
    assert gate.marks == ["victim", "later"]
    assert await output(engine, victim.id) == b"first\ncheckpoint\n"
    events = [each async for each in engine.events(0, follow=False) if each.id == victim.id]
    told = [(each.state, each.reason) for each in events if each.state in ("running", "destroying")]
    assert told == [
        *(("running", None), ("destroying", "preempted")),
        *(("running", None), ("destroying", "exited")),
    ]


async def test_a_victim_that_outlasts_its_grace_is_killed_and_runs_again(engine):
    victim = await victim_of(engine, job(2, IGNORES_THE_SIGNAL), stop_grace=0.05, queue_timeout=0)
    urgent = await launch(engine, job(1, "true", priority=1))
    assert (await engine.wait(urgent.id)).exit_code == 0
    await until(engine, victim.id, "running", preemptions=1, restarts=0)


async def test_at_equal_priority_only_one_that_passed_the_request_gives_way(engine):
    holder = await launch(engine, job(1, preemptible=True))
    large = await launch(engine, job(2))
    passer = await launch(engine, job(1, preemptible=True))
    assert await states(engine, holder.id, large.id, passer.id) == ["running", "queued", "running"]
    assert (await engine.stop(holder.id)).preemptions == 0
    await until(engine, large.id, "running")
    await until(engine, passer.id, "queued", preemptions=1)


@pytest.mark.parametrize("way", ["stop", "kill", "remove"])
async def test_a_victim_that_is_ended_during_its_grace_stays_ended(engine, way):
    victim = await victim_of(engine, job(2, IGNORES_THE_SIGNAL), stop_grace=600)
    urgent = await launch(engine, job(2, priority=1))
    await until(engine, victim.id, "running", preempted_for=urgent.name)
    ending = asyncio.ensure_future(engine.wait(victim.id))
    await asyncio.sleep(0)
    argument = {"stop": 0, "kill": signal.SIGKILL, "remove": True}[way]
    await getattr(engine, way)(victim.id, argument)
    ended = await ending
    assert (ended.reason, ended.exit_code, ended.preemptions) == ("stopped", 137, 0)
    assert (ended.stopped_by, ended.preempted_for) == (ended.owner, None)
    await until(engine, urgent.id, "running")


async def test_a_victim_that_has_not_started_yet_runs_once_and_later(engine, gate):
    holder = await launch(engine, job(2))
    victim = await launch(engine, gated(gate, 2, "mark victim", preemptible=True))
    launcher = engine.engine.launcher
    ready, is_building = launcher.ready, asyncio.Event()

    async def hang_once():
        launcher.ready = ready
        is_building.set()
        await asyncio.Future()

    launcher.ready = hang_once
    await engine.stop(holder.id)
    await is_building.wait()
    urgent = await launch(engine, gated(gate, 2, "mark urgent", priority=1))
    await engine.wait(urgent.id)
    ended = await engine.wait(victim.id)
    assert (ended.exit_code, ended.preemptions, gate.marks) == (0, 0, ["urgent", "victim"])
