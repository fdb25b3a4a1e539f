from asynccontainer.scheduler.request import Caps
from tests.scheduler.cluster import ANN, BEN, Cluster

YIELDS = {"is_preemptible": True, "grace": 10}


def test_only_a_preemptible_container_of_a_lower_priority_is_preempted():
    lab = Cluster()
    lab.ask(priority=-9)
    victim = lab.ask(**YIELDS)
    equal = lab.ask()
    assert lab.victims() == {}
    urgent = lab.ask(priority=1)
    assert lab.victims() == {victim: 10}
    assert "being stopped for it" in lab.reason(urgent)
    assert lab.requeue(victim) == [urgent]
    assert lab.end(urgent) == [victim]
    assert not lab.runs(equal)


def test_the_victims_are_the_fewest_then_the_lowest_then_the_latest():
    def preempted_for(gpus):
        lab = Cluster(gpus=5)
        holders = []
        for size, priority in ((1, -2), (1, -2), (1, -1), (2, 0)):
            lab.now += 1
            holders.append(lab.ask(gpus=size, priority=priority, **YIELDS))
        lab.ask(gpus=gpus, priority=1)
        return sorted(map(holders.index, lab.victims()))

    assert [preempted_for(gpus) for gpus in range(1, 5)] == [[1], [3], [1, 3], [0, 1, 3]]


def test_nobody_is_preempted_in_vain():
    lab = Cluster()
    lab.ask(), lab.ask(**YIELDS), lab.ask(gpus=2, priority=1)
    assert lab.victims() == {}


def test_several_requests_preempt_at_once_and_each_only_what_it_needs():
    lab = Cluster(gpus=3)
    holders = [lab.ask(**YIELDS) for _ in range(3)]
    for share in ("1/2", "1/2", 1):
        lab.ask(share=share, priority=1)
    assert lab.victims().keys() == set(holders[1:])


def test_memory_is_taken_by_preemption_too():
    lab = Cluster(memory=10)
    _, large, _ = (lab.ask(gpus=0, caps=Caps(memory=size), **YIELDS) for size in (2, 6, 2))
    lab.ask(gpus=0, caps=Caps(memory=4), priority=1)
    assert lab.victims().keys() == {large}


def test_one_that_passed_is_stopped_just_in_time_for_the_reserved_start():
    lab = Cluster()
    holder, large, passer = lab.ask(timeout=100), lab.ask(gpus=2), lab.ask(**YIELDS)
    assert lab.runs(passer)
    assert (lab.victims(), lab.scheduler.next_round) == ({}, 90)
    lab.now = 90
    lab.settle()
    assert lab.victims() == {passer: 10}
    assert lab.requeue(passer) == []
    assert lab.end(holder) == [large]


def test_a_victim_does_not_come_back_while_the_others_are_leaving():
    lab = Cluster()
    quick, slow = lab.ask(**YIELDS), lab.ask(is_preemptible=True, grace=300)
    large = lab.ask(gpus=2, priority=1)
    assert lab.victims().keys() == {quick, slow}
    assert lab.requeue(quick) == []
    assert lab.requeue(slow) == [large]


def test_gpus_beyond_a_quota_are_lent_until_any_request_within_its_own_wants_them():
    lab = Cluster(gpus=3)
    lab.limit(gpus=1, priority=9)
    _, *borrowed = (lab.ask(ANN, priority=9, is_preemptible=True, grace=600) for _ in range(3))
    assert all(map(lab.runs, borrowed))
    wanting = lab.ask(BEN, priority=-5)
    lab.ask(BEN, priority=-5)
    assert lab.victims() == {borrowed[1]: 60}
    assert lab.requeue(borrowed[1]) == [wanting]
    assert lab.victims() == {}


def test_a_users_own_borrowers_do_not_keep_it_from_its_quota():
    lab = Cluster()
    lab.limit(gpus=1)
    _, borrowed, firm = lab.ask(ANN, **YIELDS), lab.ask(ANN, **YIELDS), lab.ask(ANN)
    assert lab.victims().keys() == {borrowed}
    assert lab.requeue(borrowed) == [firm]


def test_a_request_over_its_quota_is_told_that_it_could_borrow_unless_the_quota_is_none():
    lab = Cluster()
    lab.limit(gpus=1)
    lab.ask(ANN)
    assert lab.reason(lab.ask(ANN)).endswith("it could start now as preemptible")
    lab.limit(gpus=0)
    assert not lab.runs(lab.ask(BEN, **YIELDS))


def test_a_victim_that_becomes_a_borrower_during_its_grace_has_that_cut_short():
    lab = Cluster(gpus=3)
    lab.limit(gpus=1)
    slow = lab.ask(ANN, is_preemptible=True, grace=600)
    large = lab.ask(gpus=3, priority=1)
    assert lab.victims() == {slow: 600}
    lab.scheduler.queue.remove(large.id)
    lab.ask(), lab.ask(ANN)
    wanting = lab.ask(BEN)
    assert lab.victims() == {slow: 60}
    lab.now = 30
    lab.settle()
    assert lab.victims() == {}
    assert lab.requeue(slow) == [wanting]
