import re

import pytest

from tests.support.site import launch, run, sh

pytestmark = pytest.mark.needs_cgroup("cpu", "memory")


def holder(**resources):
    return sh("exec sleep 600", resources=resources)


@pytest.mark.parametrize(
    ("stated", "request_", "words"),
    [("cpus:1", {"cpus": 0.75}, "0.75 CPUs"), ("mem:100", {"memory": "60M"}, "60 MiB of memory")],
)
async def test_stated_resources_make_containers_queue(site, stated, request_, words):
    async with site.engine(resources=stated) as engine:
        first = await launch(engine, holder(**request_))
        second = await launch(engine, sh("exit 3", resources=request_))
        assert (first.state, second.state) == ("running", "queued")
        assert f"waiting for {words}" in second.message
        assert (await run(engine, sh("true"))).exit_code == 0
        await engine.stop(first.id)
        assert (await engine.wait(second.id)).exit_code == 3


async def test_resources_that_are_not_stated_make_nothing_queue(site):
    async with site.engine() as engine:
        for _ in range(2):
            assert (await launch(engine, holder(cpus=4096, memory="1P"))).state == "running"


async def test_fractions_of_a_cpu_add_up_exactly(site):
    async with site.engine(resources="cpus:0.6") as engine:
        states = [(await launch(engine, holder(cpus=0.2))).state for _ in range(4)]
    assert states == ["running", "running", "running", "queued"]


async def test_a_small_request_does_not_starve_a_large_one(site):
    async with site.engine(resources="cpus:2") as engine:
        first, large, small = [await launch(engine, holder(cpus=cpus)) for cpus in (1, 2, 1)]
        assert "behind an earlier request" in small.message
        await engine.stop(first.id)
        async for status in engine.changes(large.id):
            if status.state == "running":
                break
        assert (await engine.status(small.id)).state == "queued"


async def test_a_request_beyond_the_stated_resources_is_refused(site):
    async with site.engine(resources="cpus:2;mem:1024") as engine:
        for resources, words in ({"cpus": 3}, "3 CPUs.*2 CPUs"), ({"memory": "2G"}, "2 GiB.*1 GiB"):
            status = (await run(engine, holder(**resources))).status
            assert status.reason == "launch_failed"
            assert re.search(words, status.message)
        assert await engine.containers(all=True) == []


async def test_reservations_survive_a_restart(site):
    async with site.engine(resources="cpus:1") as engine:
        await launch(engine, holder(cpus=1))
    async with site.engine(resources="cpus:1") as engine:
        assert (await launch(engine, holder(cpus=1))).state == "queued"


async def test_a_queued_request_waits_out_a_budget_that_has_shrunk_below_it(site):
    async with site.engine(resources="cpus:2") as engine:
        first = await launch(engine, holder(cpus=1))
        large = await launch(engine, sh("exit 3", resources={"cpus": 2}))
    async with site.engine(resources="cpus:1") as engine:
        await engine.stop(first.id)
        async for status in engine.changes(large.id):
            assert status.state != "terminated"
            if "the engine has 1 CPU in all" in (status.message or ""):
                break
        assert (await run(engine, sh("true", resources={"cpus": 1}))).exit_code == 0
    async with site.engine(resources="cpus:2") as engine:
        assert (await engine.wait(large.id)).exit_code == 3
