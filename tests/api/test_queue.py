"""Pipelines, arrays, preemption and the queue, through `Containerizer` and `connect`."""

import asyncio
from contextlib import aclosing

import pytest

from asynccontainer import LaunchError, NotFoundError, SpecError, connect
from asynccontainer.api.collecting import Collector
from asynccontainer.cli import codes
from asynccontainer.status import Reason, State, Status
from tests.support.driver import make_driver
from tests.support.site import sh

GPU = {"resources": {"gpus": 1}}


@pytest.fixture
async def one_gpu(site, way_in):
    site.settings["nvidia_driver_root"] = make_driver(site.path / "driver", 1).root
    async with way_in(**site.settings) as engine:
        yield engine


async def until(engine, **wanted):
    async with aclosing(engine.events(0)) as events:
        async for event in events:
            if all(getattr(event, key) == value for key, value in wanted.items()):
                break


async def test_stages_may_name_each_other_and_an_array_gives_its_members(engine, gate):
    last, *members, first = await engine.launch_many(
        [
            gate.spec("mark last", after=["each"]),
            gate.spec("mark $ASYNCCONTAINER_ARRAY_INDEX", name="each", array="1-2", after=["a"]),
            gate.spec("mark first", name="a"),
        ]
    )
    assert (await last.wait()).exit_code == 0
    assert (gate.marks[0], sorted(gate.marks[1:3]), gate.marks[3]) == ("first", ["1", "2"], "last")
    assert [(await each.status()).name for each in (*members, first)] == ["each-1", "each-2", "a"]
    assert [each.id for each in await engine.get_array("each")] == [each.id for each in members]
    with pytest.raises(NotFoundError, match="no array"):
        await engine.get_array("a")
    assert await engine.launch_many([]) == []


async def test_one_bad_spec_refuses_all(engine):
    good = sh("true")
    for specs, cause in (
        ([good, {"comand": "true"}], r"specs\[1\]: "),
        ([good, sh("true", after=["absent"])], "absent"),
        ([sh("true", name="a", after=["b"]), sh("true", name="b", after=["a"])], "cycle"),
        ([good] * 20_001, "at most 20000"),
        ([good, sh("true", array=20_000)], "at most 20000"),
        (good, "a list"),
    ):
        with pytest.raises(SpecError, match=cause):
            await engine.launch_many(specs)
    assert await engine.list(all=True) == []


async def test_calls_for_one_container_refuse_an_array(engine):
    array = sh("true", array=1)
    for call in (engine.run(array), engine.launch(array), engine.open(array).__aenter__()):
        with pytest.raises(SpecError, match="launch_many"):
            await call
    assert await engine.list(all=True) == []


async def test_ten_thousand_specs_fit_in_a_request_and_too_much_is_refused(site):
    specs = [sh(f"train --seed {number}", env={"RATE": "0.1"}) for number in range(9_999)]
    async with connect(**site.settings) as engine:
        # Only the agent can tell that this name is unknown, so it has read them all.
        with pytest.raises(SpecError, match="absent"):
            await engine.launch_many([*specs, sh("true", after=["absent"])])
        with pytest.raises(SpecError, match="MiB of one request"):
            await engine.launch_many([sh("true", env={"DATA": "x" * 100_000})] * 100)
        assert await engine.list(all=True) == []


async def test_a_cancelled_launch_many_leaves_all_or_none(one_gpu):
    specs = [sh("sleep 600", name="many", array=40, **GPU), sh("true", after=["many:ended"])]
    for delay in (0, 0.001, 0.003, 0.01, 0.03):
        call = asyncio.create_task(one_gpu.launch_many(specs))
        await asyncio.sleep(delay)
        call.cancel()
        await asyncio.wait([call])
        kept = [] if call.cancelled() else call.result()
        assert [each.id for each in await one_gpu.list(all=True)] == [each.id for each in kept]
        assert len(kept) in (0, 41)
        await asyncio.gather(*(each.remove(force=True) for each in kept))


@pytest.mark.parametrize("delay", [0.01, 0.1])
async def test_a_kill_of_the_agent_in_launch_many_leaves_each_container_once(site, delay):
    agent = site.start_agent()
    specs = [sh("sleep 600", name="a"), sh("true", array=40, after=["a"])]
    async with connect(**site.settings) as engine:
        call = asyncio.create_task(engine.launch_many(specs))
        await asyncio.sleep(delay)
        agent.kill()
        ids = [each.id for each in await call]
        assert (len(ids), [each.id for each in await engine.list(all=True)]) == (41, ids)


async def test_the_queue_is_in_order_with_estimates(one_gpu):
    await one_gpu.launch(sh("sleep 600", timeout="1h", **GPU))
    low = await one_gpu.launch(sh("true", timeout=60, **GPU))
    high = await one_gpu.launch(sh("true", timeout=60, priority=1, **GPU))
    queue = await one_gpu.queue()
    assert [(each.id, each.request["priority"]) for each in queue] == [(high.id, 1), (low.id, 0)]
    assert queue[0].estimated_start


async def test_an_update_reorders_the_queue_and_changes_a_timeout(one_gpu):
    holder = await one_gpu.launch(sh("sleep 600", timeout="1h", stop_grace=0, **GPU))
    first, second = await one_gpu.launch_many([sh("true", **GPU)] * 2)
    assert (await second.update(priority=1)).spec["priority"] == 1
    assert [each.id for each in await one_gpu.queue()] == [second.id, first.id]
    for bad in ({}, {"memory": object()}, {"timeout": "soon"}, {"cpus": float("nan")}):
        with pytest.raises(SpecError, match=next(iter(bad), "nothing to change")):
            await holder.update(**bad)
    assert "timeout" not in (await holder.update(timeout="none")).spec
    await holder.update(timeout=0.01)
    assert (await holder.wait()).reason == "timeout"


async def test_a_run_has_all_output_across_a_preemption(one_gpu, gate):
    script = "[ -e /was ] && exec echo again; touch /was; echo first; hold began; exec sleep 600"
    spec = gate.spec(script, "began", preemptible=True, stop_grace=0, **GPU)
    running = asyncio.create_task(one_gpu.run(spec))
    await asyncio.to_thread(gate.open, "began")
    assert (await one_gpu.run(sh("true", priority=1, **GPU))).exit_code == 0
    result = await running
    assert (result.stdout, result.exit_code, result.status.preemptions) == (b"first\nagain\n", 0, 1)


@pytest.mark.parametrize("tty", [False, True])
async def test_a_preemptible_run_takes_no_input(engine, tty):
    with pytest.raises(SpecError, match="preemptible: input cannot be read again"):
        await engine.run(sh("cat", preemptible=True, tty=tty), stdin="once")


async def test_run_and_open_wait_for_after_or_raise_its_cause_without_secrets(engine, gate):
    await engine.launch(gate.spec("hold go; exit 3", "go", name="first"))
    spec = sh("echo ran", name="next", after=["first"], env={"TOKEN": "hunter2"})
    running = asyncio.create_task(engine.run(spec))
    await until(engine, name="next", state="queued")
    await asyncio.to_thread(gate.open, "go")
    for call in (running, engine.open(spec | {"name": "box"}).__aenter__()):
        with pytest.raises(LaunchError, match="first") as failure:
            await call
        assert failure.value.status.reason == "cancelled"
        assert "hunter2" not in f"{failure.value} {failure.value!r}"
    result = await engine.run(spec | {"after": ["first:failed"]})
    assert (result.stdout, result.status.spec["env"]) == (b"ran\n", {"TOKEN": "hunter2"})
    assert "hunter2" not in repr(result)


@pytest.mark.parametrize("reason", [Reason.IDLE, Reason.TIMEOUT, Reason.OOM, Reason.STOPPED])
def test_an_exit_code_is_that_of_the_command_line(reason):
    status = Status(
        id="a", name="a", state=State.TERMINATED, reason=reason, exit_code=0, owner="a", created=""
    )
    assert Collector(None).result(status).exit_code == codes.of_container(vars(status))
