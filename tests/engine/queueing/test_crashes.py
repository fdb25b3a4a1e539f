"""The queue's promises across a kill -9 of the agent."""

import signal

import pytest

from tests.engine.queueing.jobs import SLEEP, gated, has, job
from tests.engine.recovery.conftest import Rig
from tests.support.site import sh


class QueueRig(Rig):
    def crash(self):
        self.kill()
        self.start()

    def until(self, ref, state, **fields):
        for status in self.client.stream("changes", ref=ref):
            if has(status, state, fields):
                return status
        raise AssertionError(status)

    def states(self):
        return {each["name"]: each["state"] for each in self.client.call("containers")}

    def stop(self, ref):
        return self.client.call("stop", ref=ref, grace=0)


@pytest.fixture
def rig(site):
    rig = QueueRig(site)
    rig.start()
    return rig


@pytest.mark.parametrize("case", ["ends unseen", "ends later", "not committed"])
def test_a_preemption_goes_on_and_signals_and_counts_once(rig, gate, case):
    script = f"""
        [ -e /saved ] && mark victim && exit 7
        trap 'hold signalled; hold saving; touch /saved; exit 0' TERM; hold ready; {SLEEP}
    """
    holds = ("ready", "signalled", "saving")
    victim = rig.launch(gated(gate, 2, script, *holds, preemptible=True, stop_grace=600))
    gate.open("ready")
    rig.launch(gated(gate, 2, "mark urgent", name="urgent", priority=1))
    gate.open("signalled")
    supervisor = rig.supervisor(victim)
    rig.kill()
    if case == "not committed":
        rig.edit_record(victim, lambda record: record.pop("leaves_by", None))
    if case == "ends unseen":
        gate.open("saving")
        supervisor.wait()
    rig.start()
    if case != "ends unseen":
        rig.until(victim["id"], "running", message="being preempted for urgent")
        rig.crash()  # By the end of this, the supervisor has acted on what it was told.
        gate.open("saving")
    ended = rig.wait(victim)
    assert (ended["exit_code"], ended["preemptions"], gate.marks) == (7, 1, ["urgent", "victim"])


def test_a_victim_that_was_killed_during_its_grace_stays_ended(rig, gate):
    script = f"trap 'hold signalled' TERM; trap 'hold saving; exit' INT; hold ready; {SLEEP}; wait"
    holds = ("ready", "signalled", "saving")
    victim = rig.launch(gated(gate, 2, script, *holds, preemptible=True, stop_grace=600))
    gate.open("ready")
    rig.launch(job(2, name="urgent", priority=1))
    gate.open("signalled")
    rig.client.call("kill", ref=victim["id"], signal=signal.SIGINT)
    rig.crash()
    gate.open("saving")
    rig.until("urgent", "running")
    ended = rig.until(victim["id"], "terminated", reason="stopped", preemptions=0)
    assert ended["stopped_by"] == ended["owner"]


def test_a_crash_loop_that_gave_way_stays_behind_those_that_waited(rig, gate):
    script = "[ -e /again ] && exec sleep 600; touch /again; hold crash; exit 1"
    rig.launch(gated(gate, 2, script, "crash", name="looper", restart="on-failure"))
    for name in ("first", "second"):
        rig.launch(job(2, name=name))
    gate.open("crash")
    rig.until("first", "running")
    rig.crash()
    rig.stop("first")
    rig.until("second", "running")
    assert rig.states() == {"looper": "queued", "second": "running"}


def test_one_that_passed_a_request_still_gives_way_to_it(rig):
    rig.launch(job(1, name="holder"))
    rig.launch(job(2, name="large"))
    assert rig.launch(job(1, name="passer", preemptible=True))["state"] == "running"
    rig.crash()
    rig.stop("holder")
    rig.until("large", "running")
    rig.until("passer", "queued", preemptions=1)
    rig.crash()
    assert rig.states() == {"large": "running", "passer": "queued"}
    rig.stop("large")
    rig.until("passer", "running", preemptions=1)


def test_a_reservation_keeps_its_time_and_only_short_jobs_pass_it(rig):
    rig.launch(job(1, timeout="1h"))
    large = rig.launch(job(2))
    rig.crash()
    assert rig.launch(job(1, timeout="2h"))["state"] == "queued"
    assert rig.status(large)["estimated_start"] == large["estimated_start"] is not None
    assert rig.launch(job(1, timeout="30m"))["state"] == "running"


def test_an_end_that_no_agent_saw_decides_the_dependents(rig, gate):
    first = rig.launch(gate.spec("hold end; exit 3", "end", name="first"))
    good, bad = (rig.launch(sh("true", after=[each])) for each in ("first", "first:failed"))
    supervisor = rig.supervisor(first)
    rig.kill()
    gate.open("end")
    supervisor.wait()
    rig.start()
    assert [rig.wait(each)["reason"] for each in (good, bad)] == ["cancelled", "exited"]


def test_the_end_of_a_removed_target_still_counts_and_a_namesake_does_not(rig):
    for name in ("first", "second"):
        rig.launch(job(name=name))
    good = rig.launch(sh("true", after=["first", "second:ended"]))
    bad = rig.launch(sh("true", after=["first:failed", "second:ended"]))
    rig.client.call("remove", ref="first", force=True)
    rig.launch(job(name="first"))
    rig.crash()
    assert rig.status(bad)["message"] == "waiting for second to end"
    rig.stop("second")
    assert [rig.wait(each)["reason"] for each in (good, bad)] == ["cancelled", "exited"]


def test_an_array_keeps_its_limit_and_its_order(rig):
    def running():
        return [name for name, state in rig.states().items() if state != "queued"]

    rig.launch(job(2, name="holder"))
    first = rig.launch(job(1, name="a", array=6, array_limit=1))
    rig.until("a-5", "queued")
    rig.kill()
    # As if half built, which makes it the last to recover.
    (rig.folder(first) / "upper").mkdir(parents=True)
    rig.start()
    rig.until("a-5", "queued")
    assert "waiting for 1 GPU" in rig.until("a-0", "queued")["message"]
    rig.stop("holder")
    for index in range(3):
        rig.until(f"a-{index}", "running")
        if index == 1:
            rig.crash()
        assert running() == [f"a-{index}"]
        rig.stop(f"a-{index}")


@pytest.mark.parametrize("crashes", [False, True])
def test_members_that_were_removed_before_a_dependent_came_still_count(rig, crashes):
    def remove(*refs):
        for ref in refs:
            rig.client.call("remove", ref=ref, force=True)

    rig.launch(job(name="hold"))
    rig.launch(sh("true", name="a", array=4, after=["hold:ended"]))
    remove("a-0")
    rig.stop("hold")
    for name in ("a-1", "a-2", "a-3"):
        rig.until(name, "terminated", exit_code=0)
    remove("a-3", "a-2")
    if crashes:
        rig.crash()
    conditions = ("succeeded", "started", "failed", "ended")
    ends = [rig.wait(rig.launch(sh("true", after=[f"a:{each}"]))) for each in conditions]
    assert [each["reason"] for each in ends] == ["cancelled", "cancelled", "exited", "exited"]
    assert "a-0 ended with the reason stopped" in ends[0]["message"]


def test_a_container_that_takes_a_removed_targets_id_decides_nothing(rig):
    first, _ = (rig.launch(job(name=name)) for name in ("first", "second"))
    waiting = rig.launch(sh("true", after=["first:ended", "second:ended"]))
    rig.client.call("remove", ref="first", force=True)
    rig.client.call("submit", id=first["id"], spec=job())
    rig.crash()
    assert rig.status(waiting)["message"] == "waiting for second to end"


@pytest.mark.parametrize(
    ("grace", "ending", "is_blamed"),
    [(0, "exit 3", False), (600, "exit 3", True), (0, "exit 143", True), (600, "exit 0", False)],
)
def test_a_signal_that_was_survived_is_not_blamed_for_a_later_failure(
    rig, gate, grace, ending, is_blamed
):
    script = f"trap 'hold signalled; hold end; {ending}' TERM; hold ready; {SLEEP}"
    status = rig.launch(gate.spec(script, "ready", "signalled", "end", stop_grace=grace))
    gate.open("ready")
    rig.client.call("kill", ref=status["id"], signal=signal.SIGTERM)
    gate.open("signalled")
    assert rig.status(status)["stopped_by"] is None
    gate.open("end")
    assert rig.wait(status)["stopped_by"] == (status["owner"] if is_blamed else None)
