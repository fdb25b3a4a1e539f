"""The choice among free GPUs, against brute force and on usual machines."""

import random
from itertools import combinations

import pytest

from asynccontainer.gpu.placement import best_set
from tests.gpu.harness import hold
from tests.support.driver import MockGpu
from tests.support.topologies import cube_mesh, random_devices, switched


def quality(devices):
    pairs = [(one, other, one.links[other.uuid]) for one, other in combinations(devices, 2)]
    return (
        sum(one.name == other.name for one, other, _ in pairs),
        sum(link.nvlinks for *_, link in pairs),
        sum((50 - link.pcie) // 5 + (a.numa_node == b.numa_node) for a, b, link in pairs),
    )


def brute_force(free, count):
    def merit(chosen):
        return quality(chosen), quality([device for device in free if device not in chosen])

    return list(max(combinations(free, count), key=merit))


@pytest.mark.parametrize("seed", range(40))
def test_the_choice_among_eight_is_that_of_brute_force(seed):
    dice = random.Random(seed)
    devices = dice.choice([cube_mesh(), switched(8), *[random_devices(dice, 8)] * 3])
    for free in (devices, [device for device in devices if dice.random() < 0.7]):
        for count in range(1, len(free) + 1):
            assert best_set(free, count) == brute_force(free, count)


@pytest.mark.parametrize("count", [2, 3, 14, 15])
def test_the_choice_among_sixteen_is_too(count):
    devices = random_devices(random.Random(count), 16)
    assert best_set(devices, count) == brute_force(devices, count)


@pytest.mark.parametrize("count", [1, 8, 16, 20, 39])
def test_a_larger_pool_gives_as_many_as_were_asked_for(count):
    chosen = best_set(random_devices(random.Random(count), 40), count)
    assert len({device.uuid for device in chosen}) == len(chosen) == count


async def indexes(isolator, driver, request):
    return [driver.uuids.index(uuid) for uuid in (await hold(isolator, request)).gpus]


async def test_a_single_gpu_leaves_the_linked_pairs_to_those_who_come_later(start, driver):
    links = [{3: 4}, {4: 12}, {}, {}, {}]
    driver.configure([MockGpu(nvlinks=each) for each in links])
    isolator = start()
    assert [await indexes(isolator, driver, count) for count in (1, 2, 2)] == [[2], [1, 4], [0, 3]]


async def test_models_stay_alike_and_then_near(start, driver):
    places = [("T4", 0), ("A100", 0), ("A100", 1), ("A100", 1)]
    driver.configure([MockGpu(name=name, pcie_switch=switch) for name, switch in places])
    isolator = start()
    assert await indexes(isolator, driver, 2) == [2, 3]
    assert await indexes(start(lease_dir=driver.root / "apart"), driver, 3) == [1, 2, 3]
