"""What the isolator tells the scheduler: needs, holdings, and what a waiting request lacks."""

from fractions import Fraction

import pytest

from tests.gpu.harness import ask, hold, workload
from tests.support.driver import MockGpu, MockSlice
from tests.support.mps import add_mps


def names(uuids):
    return {f"gpu:{uuid}" for uuid in uuids}


async def need_of(isolator, gpus, **fields):
    asking = workload(gpus, **fields)
    await isolator.check(asking)
    return isolator.needs(asking)


@pytest.mark.parametrize(
    ("gpus", "count", "amount"), [(1, 1, 1), ("all", 2, 1), ({"share": "1/3"}, 1, Fraction(1, 3))]
)
async def test_a_container_holds_what_it_needed_until_its_release(
    start, driver, gpus, count, amount
):
    isolator = start()
    holder = await hold(isolator, gpus)
    need = isolator.needs(holder)
    assert (need.resources, need.count, need.amount) == (names(driver.uuids), count, amount)
    assert need.gpus == count * amount
    assert isolator.held(holder) == dict.fromkeys(names(holder.gpus), amount)
    await isolator.release(holder)
    assert isolator.held(holder) == {}


async def test_a_slice_is_a_resource_of_its_own_and_counts_as_its_sevenths(start, driver):
    small, large = MockSlice("1g.10gb"), MockSlice("3g.40gb")
    driver.configure([MockGpu(slices=[small, large])])
    need = await need_of(start(), {"mig": "3g.40gb"})
    assert (need.resources, need.amount, need.gpus) == (names([large.uuid]), 1, Fraction(3, 7))


async def test_all_needs_one_fewer_while_a_gpu_is_drained(start, driver):
    isolator = start()
    await hold(isolator, "device=0")
    await isolator.drain_gpus(["1"], True)
    _, waiting = await ask(isolator, "all")
    assert (waiting.need.resources, waiting.need.count) == (names(driver.uuids[:1]), 1)
    assert await need_of(isolator, "all") != await need_of(isolator, 2)


async def test_a_request_behind_an_external_process_keeps_no_gpu_idle(start, driver, process):
    driver.configure(3)
    isolator = start()
    await hold(isolator, "device=1")
    assert (await ask(isolator, 3))[1].resources == names(driver.uuids)
    driver.occupy(0, [process.pid])
    assert (await ask(isolator, 3))[1].resources == set()
    assert (await ask(isolator, 2))[1].need.resources == names(driver.uuids[1:])


async def test_another_engines_share_is_taken_and_fills_the_gpu_for_another_group(start, driver):
    driver.configure(1)
    await hold(start(), {"share": 0.25})
    isolator, [name] = start(), names(driver.uuids)
    assert (await ask(isolator, {"share": 0.8}))[1].need.taken == {name: Fraction(1, 4)}
    add_mps(driver)
    assert (await ask(isolator, {"share": 0.25, "mps": True}))[1].need.taken == {name: 1}


async def test_a_restart_keeps_its_gpu_unless_that_is_drained(start):
    isolator = start()
    holder = await hold(isolator, "device=0")
    await isolator.drain_gpus(["1"], True)
    assert await isolator.may_keep(holder)
    await isolator.drain_gpus(["0"], True)
    assert not await isolator.may_keep(holder)


async def test_a_pid_1_that_ends_before_it_is_tracked_is_no_failure(start, process):
    isolator = start()
    holder = await hold(isolator, 2)
    process.kill()
    process.wait()
    holder.init_pid = process.pid
    await isolator.track(holder)
    assert (await ask(start()))[1].resources
