from dataclasses import replace

import pytest

from asynccontainer.errors import Error
from asynccontainer.scheduler.forecast import forecast
from asynccontainer.scheduler.request import Caps
from tests.scheduler.cluster import ANN, Cluster

HOUR = 3600


def test_only_a_request_that_ends_in_time_passes_a_reservation():
    lab = Cluster()
    lab.ask(timeout=3 * HOUR)
    large = lab.ask(gpus=2)
    endless, long = lab.ask(), lab.ask(timeout=3 * HOUR + 1)
    assert "could start now with a timeout of at most 3h, or as preemptible" in lab.reason(endless)
    assert "could start" not in lab.reason(large)
    assert not lab.runs(long)
    assert lab.runs(lab.ask(timeout=3 * HOUR))
    assert "could start" not in lab.reason(endless)


def test_any_timeout_passes_a_reservation_behind_a_holder_without_one():
    lab = Cluster()
    lab.ask(), lab.ask(gpus=2)
    assert lab.reason(lab.ask()).endswith("could start now with a timeout, or as preemptible")
    assert lab.runs(lab.ask(timeout=1000 * HOUR))


def test_a_request_for_the_gpus_of_a_service_reserves_nothing():
    lab = Cluster()
    lab.ask(is_service=True), lab.ask(gpus=2)
    assert lab.runs(lab.ask())


def test_the_budget_is_backfilled_and_what_is_spare_is_given_for_good():
    lab = Cluster(memory=10)
    lab.ask(gpus=0, caps=Caps(memory=4), timeout=HOUR)
    lab.ask(gpus=0, caps=Caps(memory=8))
    sizes = [(3, None), (2, None), (1, None), (4, HOUR)]
    later = [lab.ask(gpus=0, caps=Caps(memory=size), timeout=limit) for size, limit in sizes]
    assert [lab.runs(each) for each in later] == [False, True, False, True]


def test_a_share_that_waits_for_another_kind_of_sharing_to_end_is_not_starved():
    lab = Cluster(gpus=1)
    lab.ask(share="1/4", timeout=HOUR)
    lab.ask(share="1/4", group="mps")
    assert lab.scheduler.reservations[0].start == HOUR
    assert not lab.runs(lab.ask(share="1/4"))
    assert lab.runs(lab.ask(share="1/4", timeout=HOUR))


def test_short_first_goes_by_time_waited_over_timeout_and_no_timeout_is_two_days():
    lab = Cluster(gpus=1, is_short_first=True)
    running, endless = lab.ask(), lab.ask()
    lab.now = 46 * HOUR
    short, urgent = lab.ask(timeout=HOUR), lab.ask(timeout=99 * HOUR, priority=1)
    lab.now = 47 * HOUR
    fresh = lab.ask(timeout=HOUR)
    lab.now = 47.9 * HOUR
    for expected in (urgent, short, endless, fresh):
        assert lab.end(running) == [running := expected]


def test_a_longer_timeout_is_refused_only_to_one_that_would_delay_whom_it_passed():
    lab = Cluster()
    first, _, passer = lab.ask(timeout=2 * HOUR), lab.ask(gpus=2), lab.ask(timeout=HOUR)
    lab.settle()
    grants = lab.scheduler.allocator.grants
    lab.scheduler.check_change(grants[first.id], replace(first, time_limit=9 * HOUR))
    lab.scheduler.check_change(grants[passer.id], replace(passer, time_limit=2 * HOUR))
    with pytest.raises(Error, match="would delay"):
        lab.scheduler.check_change(grants[passer.id], replace(passer, time_limit=3 * HOUR))


def test_estimates_follow_the_limits_and_end_at_the_first_container_without_one():
    lab = Cluster()
    lab.limit(gpus=2)
    lab.ask(gpus=2, timeout=HOUR)
    large, small, endless = lab.ask(ANN, 2, timeout=HOUR), lab.ask(ANN, timeout=HOUR), lab.ask(ANN)
    lab.ask(ANN, 2)
    assert forecast(lab.scheduler, 0) == {large.id: HOUR, small.id: 2 * HOUR, endless.id: 2 * HOUR}
    assert len(lab.scheduler.queue) == 4


def test_a_varied_queue_gets_estimates_for_its_front_only_so_that_they_stay_cheap():
    lab = Cluster(gpus=1)
    lab.ask(timeout=10)
    waiting = [lab.enter(group=str(number), timeout=10) for number in range(200)]
    lab.settle()
    starts = forecast(lab.scheduler, 0)
    assert 2 < len(starts) < 20
    assert [starts[each.id] for each in waiting[:3]] == [10, 20, 30]
