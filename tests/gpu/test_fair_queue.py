"""The queue's order among users, on the GPU isolator alone."""

import asyncio
import itertools
import sys
from fractions import Fraction

import pytest

from asynccontainer.auth.principal import Member
from asynccontainer.auth.quotas import Quotas
from asynccontainer.engine.admission import Queue
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.scheduler.accounting import Accounts
from asynccontainer.scheduler.policy import MOST_PASSES
from asynccontainer.tasks import Tasks
from tests.gpu.harness import workload
from tests.gpu.test_queue_properties import Cgroups

ANN, BEN, CY = (
    Member(name=name, uid=uid, gid=uid, groups=(), uids=(), gids=())
    for uid, name in enumerate(["ann", "ben", "cy"], 70001)
)


class Lab:
    def __init__(self, isolator, tasks):
        self.used = dict.fromkeys((ANN.uid, BEN.uid, CY.uid), 0)
        self.accounts = Accounts(recent=lambda uid: self.used.get(uid, 0))
        self.hooks = HookRunner([Cgroups(isolator.host), isolator], tasks)
        self.queue = Queue(self.hooks, self.accounts)
        self.arrivals = itertools.count()

    def enter(self, member, gpus=1, **fields):
        sequence = next(self.arrivals)
        # What nothing queues for must not make a line of its own.
        asking = workload(resources={"gpus": gpus, "pids": 100 + sequence}, **fields)
        asking.member = member
        return self.queue.enter(asking, sequence, lambda: None, Fraction(gpus))

    async def ask(self, member, gpus=1, **fields):
        ticket = self.enter(member, gpus, **fields)
        await self.settle()
        return ticket

    async def end(self, ticket):
        assert ticket.admitted
        await self.hooks.undo(ticket.workload)
        await self.settle()

    async def settle(self):
        answered = asyncio.Event()
        self.queue.enter(workload(0, priority=-9), next(self.arrivals), answered.set)
        await answered.wait()

    def limit(self, **quota):
        self.accounts.use(Quotas(default=quota))
        self.queue.take_up_quotas()


@pytest.fixture
async def lab(start):
    isolator, tasks = start(), Tasks()
    await isolator.check(workload())
    lab = Lab(isolator, tasks)
    tasks.start_soon(lab.queue.serve)
    yield lab
    await tasks.close()


async def test_priority_then_what_is_held_then_what_was_used_then_arrival(lab):
    lab.limit(priority=1)
    lab.used |= {BEN.uid: 20, CY.uid: 10}
    await lab.ask(ANN)
    holder = await lab.ask(None)
    anns, bens, cys = [await lab.ask(member) for member in (ANN, BEN, CY)]
    urgent, cys_second = await lab.ask(ANN, priority=1), await lab.ask(CY)
    for following in (urgent, cys, cys_second, bens, anns):
        await lab.end(holder)
        assert following.admitted
        holder = following


async def test_a_lowered_priority_reorders_what_waits(lab):
    lab.limit(priority=9)
    holder, early, urgent = (
        await lab.ask(BEN, 2),
        await lab.ask(ANN, 2),
        lab.enter(ANN, 2, priority=9),
    )
    lab.limit(priority=0)
    await lab.end(holder)
    assert (early.admitted, urgent.admitted) == (True, False)


@pytest.mark.parametrize("rivals", [[BEN, CY], [ANN]], ids=["lighter users", "its owner's quota"])
async def test_a_large_request_is_passed_only_so_often(lab, rivals):
    turns = itertools.cycle(rivals)
    lab.limit(gpus=2)
    lab.used[ANN.uid] = 1e9
    holder, large = await lab.ask(next(turns)), await lab.ask(ANN, 2)
    passes = 0
    while (small := await lab.ask(next(turns))).admitted:
        await lab.end(holder)
        holder, passes = small, passes + 1
        assert passes <= MOST_PASSES
    assert passes == MOST_PASSES
    await lab.end(holder)
    assert (large.admitted, small.admitted) == (True, False)


async def test_a_submission_and_a_grant_cost_the_same_in_a_long_queue(lab):
    async def calls_at(length):
        while len(waiting) < length:
            waiting.append(lab.enter((ANN, BEN, CY)[len(waiting) % 3], 2))
        await lab.settle()
        holder = next(each for each in waiting if each.admitted)
        waiting.remove(holder)
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            waiting.append(await lab.ask(ANN, 2))
            await lab.end(holder)
        finally:
            sys.setprofile(None)
        return next(calls)

    waiting = []
    short = await calls_at(1000)
    assert await calls_at(10_000) < 2 * short
