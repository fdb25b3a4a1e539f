"""The engine's queue and the GPU pool together, through seeded arrivals, ends and departures."""

import asyncio
import itertools
import random

import pytest

from asynccontainer.engine.admission import Queue
from asynccontainer.isolators import Isolator
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.tasks import Tasks
from tests.gpu.harness import workload
from tests.support.driver import GIB, StandInGpu

GPUS = [
    StandInGpu(name=name, memory=memory * GIB)
    for name, memory in [("T4", 16)] * 2 + [("A100", 40), ("A100", 80)] + [("H100", 80)] * 2
]


class Cgroups(Isolator):
    name = "cgroups"


def random_request(dice):
    """A request, the UUIDs that could serve it, and how many of them it needs."""
    named = dice.sample(range(len(GPUS)), dice.randint(1, 3))
    model, memory = dice.choice(GPUS).name, dice.choice(GPUS).memory
    request, usable = dice.choice(
        [
            ({}, GPUS),
            ({"devices": named}, [GPUS[index] for index in named]),
            ({"model": model}, [gpu for gpu in GPUS if gpu.name == model]),
            ({"min_memory": memory}, [gpu for gpu in GPUS if gpu.memory >= memory]),
        ]
    )
    count = len(usable) if "devices" in request else dice.choice([1, 1, 2, len(usable)])
    return request | {"count": count}, {gpu.uuid for gpu in usable}, count


class World:
    def __init__(self, isolator, queue, dice):
        self.isolator, self.queue, self.dice = isolator, queue, dice
        self.arrivals = itertools.count()
        self.waiting, self.running = [], []

    async def arrive(self):
        request, usable, count = random_request(self.dice)
        priority, sequence = self.dice.choice([0, 0, 0, 1, -1]), next(self.arrivals)
        asking = workload(request, priority=priority)
        await self.isolator.check(asking)
        ticket = self.queue.enter(asking, sequence, lambda: None)
        ticket.usable, ticket.count, ticket.place = usable, count, (-priority, sequence)
        self.waiting.append(ticket)

    async def end(self):
        if self.running:
            ended = self.running.pop(self.dice.randrange(len(self.running)))
            await self.isolator.release(ended.workload)

    async def give_up(self):
        if self.waiting:
            self.queue.leave(self.waiting.pop(self.dice.randrange(len(self.waiting))))

    async def settle_and_check(self):
        # Once the last in line has had its answer, so has everybody.
        answered = asyncio.Event()
        self.queue.enter(workload(0, priority=-9), next(self.arrivals), answered.set)
        await answered.wait()

        granted = [ticket for ticket in self.waiting if ticket.admitted]
        self.waiting = [ticket for ticket in self.waiting if not ticket.admitted]
        self.running += granted
        held = [uuid for ticket in self.running for uuid in ticket.workload.gpus]
        assert len(held) == len(set(held)), "a GPU has two holders"
        for ticket in granted:
            gpus = set(ticket.workload.gpus)
            assert len(gpus) == ticket.count
            assert gpus <= ticket.usable
            assert not gpus & self.wanted_before(ticket), "it took what an earlier one waits for"
        for ticket in self.waiting:
            assert not ticket.workload.gpus
            free = ticket.usable - set(held) - self.wanted_before(ticket)
            assert len(free) < ticket.count, "it waits although it could run"

    def wanted_before(self, ticket):
        return set().union(*(other.usable for other in self.waiting if other.place < ticket.place))


@pytest.mark.parametrize("seed", range(8))
async def test_one_holder_each_in_order_with_nobody_starved_or_idle(start, driver, seed):
    driver.configure(GPUS)
    isolator, tasks, dice = start(), Tasks(), random.Random(seed)
    queue = Queue(HookRunner([Cgroups(isolator.host), isolator], tasks))
    world = World(isolator, queue, dice)
    tasks.start_soon(queue.serve)
    try:
        for _ in range(100):
            steps = [world.arrive, world.end, world.give_up]
            await dice.choices(steps, weights=[5, 5, 1])[0]()
            await world.settle_and_check()
        while world.running:
            await world.end()
            await world.settle_and_check()
        assert world.waiting == []
    finally:
        await tasks.close()
