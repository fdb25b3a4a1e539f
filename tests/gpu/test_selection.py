"""Which members of a pool with MIG slices a request gets, and what a bad one is told."""

import pytest

from asynccontainer.errors import Error
from tests.gpu.harness import ask, hold
from tests.support.driver import MockGpu, MockSlice

SLICES = [MockSlice("1g.10gb"), MockSlice("3g.40gb"), MockSlice("1g.10gb")]


@pytest.fixture
def isolator(start, driver):
    driver.configure([MockGpu(slices=SLICES), MockGpu()])
    return start()


@pytest.mark.parametrize("request_", [1, "all", {"share": 0.6}, {"model": "H100"}])
async def test_a_plain_request_gets_neither_a_slice_nor_its_parent(isolator, driver, request_):
    assert (await hold(isolator, request_)).gpus == [driver.uuids[1]]
    assert (await ask(isolator, request_))[1]


@pytest.mark.parametrize(
    ("request_", "numbers"),
    [
        ({"mig": "3G.40GB"}, [1]),
        ({"mig": "1g.10gb", "count": 2}, [0, 2]),
        ({"mig": "1g.10gb", "count": "all"}, [0, 2]),
        ({"devices": [SLICES[2].uuid]}, [2]),
        ("device=0:1", [1]),
    ],
    ids=["profile", "two", "all", "uuid", "index"],
)
async def test_slices_are_granted_once_by_profile_or_name(isolator, request_, numbers):
    assert (await hold(isolator, request_)).gpus == [SLICES[each].uuid for each in numbers]
    assert (await ask(isolator, request_))[1]


@pytest.mark.parametrize(
    "request_",
    [
        2,
        {"mig": "9g.1gb"},
        {"mig": "3g.40gb", "count": 2},
        {"model": "T4"},
        "device=0",
        "device=0:5",
    ],
    ids=str,
)
async def test_a_hopeless_request_is_told_what_the_pool_has(isolator, request_):
    with pytest.raises(Error) as caught:
        await ask(isolator, request_)
    for part in ("in MIG mode", "2 x MIG slice 1g.10gb", "(index 0:0, 0:2)", "80 GiB (index 1)"):
        assert part in str(caught.value)


async def test_all_leaves_out_a_drained_gpu(start, driver):
    isolator = start()
    await isolator.drain_gpus(["0"], True)
    assert (await hold(isolator, "all")).gpus == [driver.uuids[1]]
