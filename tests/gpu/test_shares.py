"""Parts of a GPU: their sums, their packing, their place in the queue, and their leases."""

import asyncio
import json
import subprocess
import sys
import time
from fractions import Fraction

import pytest

from asynccontainer.errors import Error
from asynccontainer.gpu.shares import Holding, Portion
from asynccontainer.isolators import Waiting
from asynccontainer.isolators.gpu import admission
from tests.gpu.harness import admitted, ask, hold, workload
from tests.support.driver import MockGpu
from tests.support.mps import add_mps

RIVAL = """
import asyncio, os, sys
from fractions import Fraction
from pathlib import Path
from asynccontainer.gpu.leases.leases import Leases
from asynccontainer.gpu.shares import Holding, Portion

async def main(folder):
    woken = asyncio.Event()
    leases = Leases(folder / "leases", str(os.getpid()), woken.set)
    mark = folder / "in use" / str(os.getpid())
    for turn in map(str, range(40)):
        holding = Holding(turn, Portion(Fraction(2, 5)))
        while not await leases.claim(turn, lambda full: list({"GPU-0"} - full), holding):
            await woken.wait()
            woken.clear()
        mark.touch()
        await asyncio.sleep(0)
        assert len(os.listdir(mark.parent)) <= 2
        mark.unlink()
        leases.release(turn)

print(flush=True)
sys.stdin.read()
asyncio.run(main(Path(sys.argv[1])))
"""


async def places(isolator, driver, *shares):
    holders = [await hold(isolator, {"share": share}) for share in shares]
    return [driver.uuids.index(holder.gpus[0]) for holder in holders]


@pytest.mark.parametrize("shares", [[0.1] * 10, ["1/3"] * 3, [0.1, 0.2, 0.7], [0.999, 0.001]])
async def test_shares_add_up_exactly(start, driver, shares):
    assert await places(start(), driver, *shares, 0.001) == [0] * len(shares) + [1]


async def test_a_share_goes_to_the_fullest_gpu_with_room(start, driver):
    isolator = start()
    assert await places(isolator, driver, 0.5, 0.7, 0.3, 0.4) == [0, 1, 1, 0]
    _, waiting = await ask(isolator, {"share": 0.2})
    assert waiting.message == "waiting for a share of 1/5 of 1 GPU: none has room"


async def test_a_whole_gpu_and_a_share_exclude_each_other(start):
    isolator = start()
    sharer, holder = await hold(isolator, {"share": 0.01}), await hold(isolator)
    assert (await ask(isolator))[1]
    assert (await ask(isolator, {"share": 0.01, "devices": holder.gpus}))[1]
    await isolator.release(sharer)
    await hold(isolator)


async def test_shares_do_not_pass_an_earlier_request_for_the_whole(start, driver):
    driver.configure(1)
    isolator = start()
    await hold(isolator, {"share": 0.1})
    _, whole = await ask(isolator)
    waiting = await isolator.admit(workload({"share": 0.1}), whole.resources)
    assert "earlier requests come first" in waiting.message


async def test_engines_pack_together_and_wake_each_other(start, driver):
    driver.configure(1)
    one, other, began = start(), start(), time.time()
    first, second = await hold(one, {"share": 0.6}), await hold(other, {"share": 0.4})
    holdings = other._leases.holdings(driver.uuids[0])
    assert [(each.container, str(each.portion.share)) for each in holdings] == [
        (first.id, "3/5"),
        (second.id, "2/5"),
    ]
    assert all(began <= each.since <= time.time() for each in holdings)
    waiter, waiting = await ask(other, {"share": 0.5})
    assert waiting
    await one.release(first)
    assert await admitted(other, waiter) == driver.uuids


async def test_a_share_and_its_age_outlast_the_engine(start, driver, process):
    before = start(engine_id="same")
    holder = await hold(before, {"share": 0.7})
    holder.pid = process.pid
    await before.isolate(holder, process.pid)
    held = before._leases.holdings(driver.uuids[0])
    await before.close()
    other = start()
    assert await places(other, driver, 0.4) == [1]
    assert other._leases.holdings(driver.uuids[0]) == held

    after = start(engine_id="same")
    holder._stored.states = json.loads(json.dumps(holder._stored.states))
    await after.recover([holder])
    assert after._leases.holdings(driver.uuids[0]) == held
    assert await places(after, driver, 0.3, 0.1) == [0, 1]


@pytest.mark.parametrize("share", ["0", "-1/2", "1/0", "1e999999999", "3/2", "half"])
async def test_a_lease_with_a_senseless_share_holds_the_whole(start, driver, tmp_path, share):
    await hold(start(), {"share": 0.1})
    [lease] = (tmp_path / "leases").iterdir()
    record = json.loads(lease.read_text()) | {"share": share}
    (lease.parent / f"{driver.uuids[0]}.odd.one.json").write_text(json.dumps(record))
    assert await places(start(), driver, 0.1) == [1]


async def test_mps_clients_share_only_with_those_of_their_engine_and_user(start, driver):
    driver.configure(1)
    isolator = start()
    await isolator.check(workload())

    async def reserve(engine, user, mps=True):
        asking = workload({"share": 0.1, "mps": mps}, user=user)
        request = asking.spec.resources.gpus
        holding = Holding(asking.id, admission.portion_of(asking, request, engine))
        demand = isolator._found.pool.demand(request)
        answer = await admission.reserve(isolator._leases, demand, holding, set(), {})
        return answer.message if isinstance(answer, Waiting) else answer

    assert await reserve("a", "1000") == await reserve("a", "1000") == driver.uuids
    assert "GPU 0 is shared through MPS" in await reserve("a", "1000", mps=False)
    assert "by another user or engine" in await reserve("a", "1001")
    assert "by another user or engine" in await reserve("b", "1000")


async def test_a_request_that_needs_an_unavailable_gpu_keeps_no_other_idle(start, driver):
    isolator, both = start(), workload(2)
    await isolator.check(both)
    demand = isolator._found.pool.demand(both.spec.resources.gpus)
    holding = Holding(both.id, Portion(Fraction(1)))
    out = {driver.uuids[1]: "is drained"}
    waiting = await admission.reserve(isolator._leases, demand, holding, set(), out)
    assert (waiting.message, waiting.resources) == ("waiting for 2 GPUs: GPU 1 is drained", set())


async def test_racing_engines_never_take_more_than_the_whole(tmp_path):
    (tmp_path / "in use").mkdir()
    command = [sys.executable, "-c", RIVAL, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    rivals = [await asyncio.create_subprocess_exec(*command, **pipes) for _ in range(4)]
    try:
        async with asyncio.timeout(60):
            for rival in rivals:
                await rival.stdout.readline()
            for rival in rivals:
                rival.stdin.close()
            assert [await rival.wait() for rival in rivals] == [0] * 4
    finally:
        for rival in rivals:
            if rival.returncode is None:
                rival.kill()
                await rival.wait()


async def test_a_gpu_in_exclusive_compute_mode_is_shared_only_through_mps(start, driver):
    driver.configure([MockGpu(compute_mode="exclusive_process"), MockGpu()])
    add_mps(driver)
    isolator = start()
    assert (await hold(isolator, {"share": 0.5})).gpus == driver.uuids[1:]
    with pytest.raises(Error, match=r'(?s)exclusive compute mode \(index 0\).*"mps": true'):
        await ask(isolator, {"share": 0.5, "devices": [0]})
    whole = await hold(isolator)
    await isolator.release(whole)
    assert (await hold(isolator, {"share": 0.5, "mps": True})).gpus == driver.uuids[:1]
