"""The queue of a shared agent, with real accounts: borrowing, and what members may name."""

import pytest

from tests.auth.members.conftest import team as team
from tests.auth.members.test_apart import ask
from tests.auth.members.test_quotas import Root, give_gpus, job, launch
from tests.support.agents import kill_agent


@pytest.fixture
def root(team):
    return Root({"socket": team.socket})


def test_a_member_borrows_an_idle_gpu_until_another_needs_it_even_after_a_crash(team, root):
    give_gpus(team, 2)
    config = "[quotas.default]\ngpus = 1\n"
    agent = team.serve(config)
    own, firm, borrowed = launch(team.alice, job(1), job(1), job(1, preemptible=True))
    assert [each["state"] for each in (own, firm, borrowed)] == ["running", "queued", "running"]
    kill_agent(team, agent)
    team.serve(config)
    [bobs] = launch(team.bob, job(1, name="secret"))
    root.until(bobs, "running")
    waiting = root.until(borrowed, "queued", "preempted")
    assert waiting["preempted_for"] == f"the container {bobs['id']} of bob"
    stopped = root.call("stop", ref=bobs["id"])
    assert (stopped["stopped_by"], stopped["message"]) == ("root", "stopped by root")
    root.until(borrowed, "running")
    assert root.call("status", ref=firm["id"])["state"] == "queued"


def test_a_member_cannot_wait_for_anothers_container_or_array(team):
    team.serve()
    first, _ = launch(team.alice, job(name="first"), job(name="all", array=2, after=["first"]))
    for each in launch(team.bob, *(job(after=[ref]) for ref in ("first", first["id"], "all"))):
        assert each["state"] == "refused"
        assert "no container has the id or name" in each["message"]


def test_an_array_fits_its_owners_quota_whole_or_is_refused(team, root):
    team.serve("[quotas.default]\ncontainers = 1\nqueued = 3\n")
    large, small = launch(team.alice, job(array=4), job(0, "true", name="a", array=3))
    assert (large["state"], small["array"]) == ("refused", "a")
    assert "alice's quota" in large["message"]
    ends = [root.call("wait", ref=each["id"]) for each in root.call("containers", all=True)]
    assert [each["reason"] for each in ends] == ["exited"] * 3


def test_a_member_cannot_join_anothers_array_by_its_id(team, root):
    team.serve()
    [first] = launch(team.alice, job(name="a", array=2))
    root.call("remove", ref=first["id"], force=True)
    [refusal] = ask(team, team.bob, ("submit", {"id": first["id"], "spec": job(array=1)}))
    assert "cannot be used" in refusal
    assert [each["name"] for each in root.call("containers")] == ["a-1"]


def test_a_members_grace_cannot_put_off_a_preemption_for_long(team):
    team.serve()
    specs = (job(preemptible=True, stop_grace=each) for each in ("11m", "10m"))
    long, short, firm = launch(team.alice, *specs, job(stop_grace="1d"))
    assert [each["state"] for each in (long, short, firm)] == ["refused", "running", "running"]
    assert "stop_grace is at most 600 s" in long["message"]
