"""A request stays with the pool that accepted it, whichever engine takes it up."""

import json

import pytest

from asynccontainer.errors import Error, HostError
from tests.gpu.harness import hold, workload
from tests.support.driver import MockGpu, make_driver


@pytest.fixture
def driver(tmp_path):
    return make_driver(tmp_path / "driver", gpus=4)


async def accepted(isolator, gpus=1):
    """A request as the next engine reads it from its record."""
    request = workload(gpus)
    await isolator.check(request)
    request._stored.states = json.loads(json.dumps(request._stored.states))
    return request


async def granted(isolator, request):
    await isolator.check(request)
    await isolator.provision(request)
    assert await isolator.admit(request, set()) is None
    return list(request.gpus)


@pytest.mark.parametrize(("gpus", "indexes"), [(1, [2]), (2, [2, 3]), ("all", [2, 3])])
async def test_a_wider_pool_grants_only_gpus_of_the_accepting_one(start, driver, gpus, indexes):
    request, wider = await accepted(start(nvidia_gpu_devices="2,3"), gpus), start()
    for _attempt in range(2):
        assert await granted(wider, request) == [driver.uuids[index] for index in indexes]
        await wider.release(request)


async def test_it_waits_for_its_own_gpus_and_claims_no_other(start, driver):
    request, wider = await accepted(start(nvidia_gpu_devices="3")), start()
    other = await accepted(wider)
    await hold(wider, {"devices": [3]})
    assert (await wider.admit(request, set())).resources == {f"gpu:{driver.uuids[3]}"}
    assert wider.needs(request) != wider.needs(other)


@pytest.mark.parametrize(
    ("first", "gpus", "then"),
    [
        (None, 2, "0"),
        (None, "all", "0,1,2"),
        (None, {"devices": [3]}, "0"),
        (None, 1, ""),
        ("2,3", 1, "0,1"),
        ("2,3", "all", "1,2"),
    ],
)
async def test_a_pool_that_cannot_meet_it_has_it_wait_and_says_why(start, first, gpus, then):
    accepting = start(nvidia_gpu_devices=first)
    request = await accepted(accepting, gpus)
    with pytest.raises(HostError, match=rf"pool that accepted it.*--nvidia-gpu-devices={then}\)"):
        await start(nvidia_gpu_devices=then).check(request)
    assert await granted(accepting, request)


@pytest.mark.parametrize("devices", [None, "0,1"])
async def test_under_the_same_settings_it_follows_replaced_devices(start, driver, devices):
    request = await accepted(start(nvidia_gpu_devices=devices), "all")
    driver.configure(4)
    expected = driver.uuids[: 2 if devices else 4]
    assert await granted(start(nvidia_gpu_devices=devices), request) == expected


async def test_all_leaves_out_a_faulty_gpu_and_waits_for_a_missing_one(start, driver):
    request, sound = await accepted(start(), "all"), driver.gpus[:3]
    driver.configure(sound)
    with pytest.raises(HostError, match="needs 4 GPUs"):
        await start().check(request)
    driver.configure([*sound, MockGpu(faults={"handle": "lost"})])
    assert await granted(start(), request) == driver.uuids[:3]


async def test_a_record_with_no_pool_is_bound_to_the_first_that_can_meet_it(start, driver):
    request, saved = workload(2), []

    async def checkpoint():
        saved.append(json.dumps(request._stored.states))

    request.checkpoint = checkpoint
    small, first = start(nvidia_gpu_devices="0"), start(nvidia_gpu_devices="2,3")
    for isolator in (small, first):
        await isolator.recover([request])
    with pytest.raises(Error, match="cannot grant 2 GPUs"):
        await small.check(request)
    await first.check(request)
    request._stored.states = json.loads(*saved)
    assert await granted(start(), request) == driver.uuids[2:]
