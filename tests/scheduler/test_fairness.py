"""The queue's order among users."""

import itertools
import sys

import pytest

from asynccontainer.auth.principal import ROOT
from asynccontainer.scheduler.policy import MOST_PASSES
from asynccontainer.scheduler.request import Caps
from tests.scheduler.cluster import ANN, BEN, CY, Cluster


@pytest.fixture
def lab():
    return Cluster(gpus=2)


def test_priority_then_what_is_held_then_what_was_used_then_arrival(lab):
    lab.used |= {BEN.uid: 20, CY.uid: 10}
    lab.ask(ANN)
    holder = lab.ask(ROOT)
    anns, bens, cys = (lab.ask(member) for member in (ANN, BEN, CY))
    urgent, cys_second = lab.ask(ANN, priority=1), lab.ask(CY)
    for following in (urgent, cys, cys_second, bens, anns):
        assert lab.end(holder) == [following]
        holder = following


@pytest.mark.parametrize("rivals", [[BEN, CY], [ANN]], ids=["lighter users", "its owner's quota"])
def test_a_large_request_is_passed_only_so_often(lab, rivals):
    turns = itertools.cycle(rivals)
    lab.limit(gpus=2)
    lab.used[ANN.uid] = 1e9
    holder, large = lab.ask(next(turns)), lab.ask(ANN, 2)
    passes = 0
    while lab.runs(small := lab.ask(next(turns))):
        lab.end(holder)
        holder, passes = small, passes + 1
        assert passes <= MOST_PASSES
    assert passes == MOST_PASSES
    assert lab.end(holder) == [large]


def test_a_submission_and_a_grant_cost_about_the_same_in_a_long_queue_of_different_requests():
    lab, arrivals = Cluster(gpus=2, memory=1 << 40), itertools.count(1)

    def enter():
        number = next(arrivals)
        lab.enter((ANN, BEN, CY)[number % 3], 2, caps=Caps(memory=number), time_limit=number)

    def calls_at(length):
        while len(lab.scheduler.queue) < length:
            enter()
        lab.settle()
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            for _ in range(20):
                enter()
                lab.settle()
                (grant,) = lab.scheduler.allocator.grants.values()
                lab.end(grant.request)
        finally:
            sys.setprofile(None)
        return next(calls)

    short = calls_at(1000)
    assert calls_at(10_000) < 2 * short
