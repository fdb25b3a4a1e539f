"""`after`: a container starts once its conditions are met, and is cancelled if they cannot be."""

import pytest

from asynccontainer.errors import SpecError
from tests.engine.queueing.jobs import job, states, submit_many, until
from tests.support.site import launch, sh

CONDITIONS = ("succeeded", "failed", "ended", "started")


async def dependents_of(engine, name):
    """A container for each condition, named after it."""
    await submit_many(engine, *(sh("true", name=c, after=[f"{name}:{c}"]) for c in CONDITIONS))


async def that_ran(engine):
    ends = {name: (await engine.wait(name)).reason for name in CONDITIONS}
    assert set(ends.values()) <= {"exited", "cancelled"}
    return " ".join(name for name, reason in ends.items() if reason == "exited")


@pytest.mark.parametrize(
    ("code", "met"), [(0, "succeeded ended started"), (3, "failed ended started")]
)
async def test_each_condition_follows_its_target_and_what_has_ended_counts(engine, gate, code, met):
    await launch(engine, gate.spec(f"hold end; exit {code}", "end", name="first"))
    await dependents_of(engine, "first")
    await engine.wait("started")
    for name, verb in [("succeeded", "succeed"), ("failed", "fail"), ("ended", "end")]:
        await until(engine, name, "queued", message=f"waiting for first to {verb}")
    gate.open("end")
    assert await that_ran(engine) == met
    await dependents_of(engine, "first")
    assert await that_ran(engine) == met


async def test_a_target_that_is_removed_before_it_starts_has_failed(engine):
    await launch(engine, job(2))
    await launch(engine, job(1, name="first"))
    await dependents_of(engine, "first")
    await engine.remove("first", force=True)
    assert await that_ran(engine) == "failed ended"


@pytest.mark.parametrize(
    ("code", "met"), [(0, "succeeded ended started"), (3, "failed ended started")]
)
async def test_an_array_counts_whole_and_so_do_its_removed_members(engine, gate, code, met):
    script = f'hold "m$ASYNCCONTAINER_ARRAY_INDEX"; exit $((!ASYNCCONTAINER_ARRAY_INDEX * {code}))'
    await launch(engine, gate.spec(script, "m0", "m1", name="all", array=2, array_limit=1))
    await dependents_of(engine, "all")
    for name in CONDITIONS:
        await until(engine, name, "queued")
    gate.open("m0")
    await engine.wait("all-0")
    await engine.remove("all-0")
    await engine.wait("started")
    assert await states(engine, "failed", "ended") == ["queued", "queued"]
    gate.open("m1")
    assert await that_ran(engine) == met


async def test_a_failure_cancels_the_whole_chain_and_each_says_why(engine):
    await submit_many(
        engine,
        sh("true", name="alarm", after=["c:failed"]),
        sh("true", name="c", after=["b"]),
        sh("true", name="b", after=["a"], restart="always"),
        sh("exit 3", name="a"),
    )
    b, c, alarm = [await engine.wait(name) for name in ("b", "c", "alarm")]
    assert {(each.reason, each.started) for each in (b, c, alarm)} == {("cancelled", None)}
    assert b.message == "it waited for a to succeed, but a ended with exit code 3"
    assert c.message == "it waited for b to succeed, but b ended with the reason cancelled"


async def test_a_dependent_reserves_nothing_and_its_queue_timeout_has_not_begun(engine):
    await launch(engine, job(name="first"))
    second = await launch(engine, job(2, "true", after=["first:ended"], queue_timeout=0))
    other = await launch(engine, job(2))
    assert (second.state, other.state) == ("queued", "running")
    await engine.stop(other.id)
    await engine.stop("first")
    assert (await engine.wait(second.id)).exit_code == 0


async def test_neither_a_preemption_nor_a_restart_is_the_end_of_a_target(engine, gate):
    script = "[ -s /gate/marks ] || exec sleep 600; [ -e /again ] && exit; touch /again; exit 1"
    fields = {"name": "first", "preemptible": True, "restart": "on-failure"}
    await launch(engine, gate.spec(script, resources={"gpus": 2}, **fields))
    await dependents_of(engine, "first")
    await launch(engine, gate.spec("mark urgent", resources={"gpus": 2}, priority=1))
    assert await that_ran(engine) == "succeeded ended started"
    ended = await engine.status("first")
    assert (ended.preemptions, ended.restarts) == (1, 1)


async def test_a_cycle_or_an_unknown_name_refuses_the_whole_submission(engine):
    for specs, cause in [
        ([job(name="a", after=["a"])], "a cycle: a after a"),
        ([job(name="a", after=["b"]), job(name="b", after=["a:started"])], "a cycle"),
        ([job(name="a", array=2, after=["a-1"])], "a cycle"),
        ([job(after=["absent"])], "after: no container has the id or name 'absent'"),
    ]:
        with pytest.raises(SpecError, match=cause):
            await submit_many(engine, job(), *specs)
    assert await engine.containers(all=True) == []
