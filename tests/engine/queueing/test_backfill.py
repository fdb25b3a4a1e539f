"""Who may start ahead of a request that waits, and when each is told that it will start."""

from datetime import datetime

import pytest

from tests.engine.queueing.jobs import gated, job, states, until
from tests.support.driver import MockGpu, MockSlice
from tests.support.site import launch, sh

SLICED = [MockGpu(slices=[MockSlice(), MockSlice()])]
SLICE = {"mig": "1g.10gb"}
CPU, MEMORY = (pytest.mark.needs_cgroup(name) for name in ("cpu", "memory"))


@pytest.mark.parametrize(
    ("gpus", "half", "whole"),
    [
        pytest.param(2, {"gpus": 1}, {"gpus": 2}, id="whole GPUs"),
        pytest.param(1, {"gpus": {"share": 0.5}}, {"gpus": 1}, id="shares"),
        pytest.param(SLICED, {"gpus": SLICE}, {"gpus": SLICE | {"count": 2}}, id="slices"),
        pytest.param(1, {"cpus": 1}, {"cpus": 2}, id="CPUs", marks=CPU),
        pytest.param(1, {"memory": "128M"}, {"memory": "256M"}, id="memory", marks=MEMORY),
    ],
)
async def test_only_a_job_that_ends_in_time_passes_a_reservation(pool, gpus, half, whole):
    def sleeper(resources, **fields):
        return sh("exec sleep 600", resources=resources, **fields)

    async with pool(gpus, resources="cpus:2;mem:256") as engine:
        holder = await launch(engine, sleeper(half, timeout="10h"))
        large = await launch(engine, sleeper(whole))
        endless = await launch(engine, sleeper(half))
        long = await launch(engine, sleeper(half, timeout="11h"))
        assert [large.state, endless.state, long.state] == ["queued"] * 3
        for each in (endless, long):
            hint = "it could start now with a timeout of at most 10h, or as preemptible"
            message = (await engine.status(each.id)).message
            assert message.replace("9h", "10h").endswith(hint)
        short = await launch(engine, sleeper(half, timeout="9h"))
        assert short.state == "running"
        await engine.stop(short.id)
        await engine.stop(holder.id)
        await until(engine, large.id, "running")
        assert await states(engine, endless.id, long.id) == ["queued", "queued"]


async def test_nobody_reserves_a_gpu_beside_one_that_a_service_holds(engine):
    await launch(engine, job(1, restart="always"))
    large = await launch(engine, job(2))
    assert (large.state, large.estimated_start) == ("queued", None)
    assert (await launch(engine, job(1))).state == "running"


async def test_a_crash_loop_gives_its_gpus_to_a_request_that_waits_and_goes_on_later(engine, gate):
    script = "[ -s /gate/marks ] && exec sleep 600; hold crash; exit 1"
    looper = await launch(engine, gated(gate, 2, script, "crash", restart="on-failure"))
    other = await launch(engine, gated(gate, 1, "mark other"))
    gate.open("crash")
    assert (await engine.wait(other.id)).exit_code == 0
    assert len((await until(engine, looper.id, "running", restarts=1)).gpus) == 2


@pytest.mark.parametrize(
    ("settings", "order"), [({}, ["100h", "1m"]), ({"queue_order": "short-first"}, ["1m", "100h"])]
)
async def test_short_jobs_go_first_only_if_the_setting_says_so(pool, gate, settings, order):
    async with pool(1, **settings) as engine:
        holder = await launch(engine, job(1))
        for limit in ("100h", "1m"):
            await launch(engine, gated(gate, 1, f"mark {limit}", name=f"t{limit}", timeout=limit))
        assert [each.name[1:] for each in await engine.queue()] == order
        await engine.stop(holder.id)
        for limit in order:
            await engine.wait(f"t{limit}")
        assert gate.marks == order


async def test_estimated_starts_add_up_the_time_limits_until_one_is_missing(engine):
    holder = await launch(engine, job(2, timeout="1h"))
    for timeout in ("2h", None, "1m"):
        await launch(engine, job(2, timeout=timeout))
    first, second, third = await engine.queue()

    def hours_until(status):
        start, now = map(datetime.fromisoformat, (status.estimated_start, holder.started))
        return (start - now).total_seconds() / 3600

    assert [hours_until(first), hours_until(second)] == pytest.approx([1, 3], abs=0.02)
    assert third.estimated_start is None
    assert (await engine.status(second.id)).estimated_start == second.estimated_start
    await engine.stop(first.id)
    assert hours_until(await engine.status(second.id)) == pytest.approx(1, abs=0.02)
