import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from asynccontainer.linux.process import identify
from tests.support.gate import Watched
from tests.support.probe import held
from tests.support.site import init_of, sh


def test_running_and_queued_work_goes_on_as_if_nothing_happened(rig, gate):
    rig.start()
    stays = rig.launch(gate.spec("echo one; hold a; echo two; exit 3", "a"), gpus=1)
    ends = rig.launch(gate.spec("echo one; hold b; seq 50000; exit 4", "b"), gpus=1)
    queued = [
        rig.launch(gate.spec(f"mark {name}", priority=priority), gpus=2)
        for name, priority in [("second", 0), ("first", 1), ("third", 0)]
    ]
    supervisor = rig.supervisor(ends)
    rig.kill()
    gate.open("b")
    supervisor.wait()
    rig.start()

    assert rig.status(stays) == stays
    assert rig.holders() == [stays["id"]]
    ended = rig.status(ends)
    assert (ended["state"], ended["reason"], ended["exit_code"]) == ("terminated", "exited", 4)
    assert rig.output(ends).split() == [b"one", *(b"%d" % n for n in range(1, 50001))]
    assert [rig.status(each)["state"] for each in queued] == ["queued"] * 3
    gate.open("a")
    assert [rig.wait(each)["exit_code"] for each in [stays, *queued]] == [3, 0, 0, 0]
    assert rig.output(stays) == b"one\ntwo\n"
    assert gate.marks == ["first", "second", "third"]


def test_timeouts_fire_while_there_is_no_agent(rig):
    rig.start()
    running = rig.launch(sh("exec sleep 600", timeout=1), gpus=2)
    queued = rig.launch(sh("true", queue_timeout=0.5), gpus=1)
    supervisor = rig.supervisor(running)
    rig.client.call("gpus")
    rig.kill()
    supervisor.wait()
    rig.start()
    assert rig.wait(running)["reason"] == "timeout"
    assert "queue_timeout" in rig.wait(queued)["message"]


@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize(
    "hook", ["provision", "admit", "prepare", "isolate", "watch", "explain", "cleanup", "release"]
)
def test_a_death_in_any_phase_runs_the_command_once_and_leaks_nothing(rig, site, gate, hook):
    rig.start()
    script = (
        "mark ran; echo out; hold a; exit 5" if hook == "watch" else "mark ran; echo out; exit 5"
    )
    spec = gate.spec(script, "a", resources={"gpus": 2}, isolators={"probe": {hook: "die"}})
    # The client rides through the death, which may come before the agent has answered it.
    launching = site.popen("launch", site.spec_file(spec))
    assert rig.agent.wait() == -signal.SIGKILL
    rig.start()
    if hook == "watch":
        gate.open("a")
    assert (launching.stdout.read(), launching.wait()) == (b"out\n", 5)
    assert (gate.marks, held(site), rig.holders()) == (["ran"], [], [])
    assert {folder.name for folder in site.cgroups()} <= {site.cgroup}


def test_a_start_mark_whose_command_was_never_released_is_launched_again(rig, gate):
    rig.start()
    status = rig.launch(gate.spec("hold a; mark ran", "a"), gpus=1)
    supervisor = rig.supervisor(status)
    rig.kill()
    os.kill(status["pid"], signal.SIGKILL)
    supervisor.wait()
    # What a supervisor records if the agent dies between the commit and its word to start.
    record = rig.folder(status) / "exit"
    record.write_bytes(record.read_bytes().replace(b'"released": true', b'"released":false'))
    rig.start()
    gate.open("a")
    assert (rig.wait(status)["exit_code"], gate.marks) == (0, ["ran"])


def test_a_stop_is_carried_through_while_there_is_no_agent(rig, site, gate):
    rig.start()
    script = "trap 'hold told; hold a; exit 6' TERM; hold up; sleep 600 & wait"
    status = rig.launch(gate.spec(script, "up", "told", "a"))
    gate.open("up")
    stopping = site.popen("stop", "--grace", 600, status["id"])
    gate.open("told")
    stopping.kill()
    rig.kill()
    gate.open("a")
    rig.start()
    ended = rig.wait(status)
    assert (ended["reason"], ended["exit_code"]) == ("stopped", 6)


@pytest.mark.parametrize("agent_is_down", [False, True])
def test_a_killed_supervisor_ends_its_container_before_the_gpu_moves_on(rig, gate, agent_is_down):
    rig.start()
    holder = rig.launch(gate.spec("setsid sleep 600 & hold up; wait", "up"), gpus=2)
    gate.open("up")
    inside = [Watched(each.pid) for each in psutil.Process(holder["pid"]).children(recursive=True)]
    waiter = rig.launch(sh("exec sleep 600"), gpus=2)
    if agent_is_down:
        rig.kill()
    os.kill(rig.supervisor(holder).pid, signal.SIGKILL)
    if agent_is_down:
        rig.start()
    assert any(each["gpus"] for each in rig.client.changes(waiter["id"]))
    assert all(process.has_ended() for process in inside)
    ended = rig.wait(holder)
    assert (ended["reason"], ended["exit_code"]) == ("lost", None)
    assert "supervisor was killed" in ended["message"]


@pytest.mark.parametrize("case", ["reused pid", "reboot"])
def test_r1_a_stranger_with_the_recorded_pid_is_left_alone(rig, site, case):
    rig.start()
    status = rig.launch(sh("exec sleep 600"), gpus=2)
    init = Watched(status["pid"])
    supervisor = rig.supervisor(status)
    rig.kill()
    os.kill(supervisor.pid, signal.SIGKILL)
    init.wait()
    stranger = site.own(subprocess.Popen(["sleep", "600"]))
    boot, pid, start = identify(stranger.pid)
    identity = [boot, pid, start - 1] if case == "reused pid" else ["another boot", pid, start]
    rig.edit_record(status, lambda it: it["attempt"].update(supervisor=identity, init=identity))
    rig.start()
    assert rig.status(status)["reason"] == "lost"
    assert rig.holders() == []
    assert rig.launch(sh("true", queue_timeout=0), gpus=2)["started"]
    assert stranger.poll() is None


def test_what_has_no_record_is_destroyed(rig, site):
    rig.start()
    orphan, kept = rig.launch(sh("exec sleep 600"), gpus=1), rig.launch(sh("exec sleep 600"))
    init = Watched(orphan["pid"])
    rig.kill()
    rig.sql("DELETE FROM containers WHERE key = ?", orphan["id"])
    rig.start()
    assert init.has_ended()
    assert not rig.folder(orphan).exists()
    assert not [folder for folder in site.cgroups() if orphan["id"] in folder.name]
    assert (rig.status(kept), rig.holders()) == (kept, [])


def test_a_held_gpu_that_left_the_pool_stays_with_its_holder(rig, site):
    rig.start()
    holder = rig.launch(sh("exec sleep 600", resources={"gpus": {"devices": [1]}}))
    rig.kill()
    site.settings["nvidia_gpu_devices"] = "0"
    rig.start()
    assert rig.status(holder) == holder
    assert rig.launch(sh("exec sleep 600"), gpus=1)["gpus"] != holder["gpus"]
    assert rig.launch(sh("true"), gpus=1)["state"] == "queued"


def test_an_idle_agent_whose_containers_hold_no_gpu_never_wakes(rig):
    rig.start()
    rig.launch(sh("exec sleep 600", name="first"))
    rig.launch(sh("true", after=["first"]), gpus=1)
    # The call that it sleeps in has no time limit.
    path = Path(f"/proc/{rig.agent.pid}/syscall")
    while len(call := path.read_text().split()) < 5 or int(call[4], 16) & 0xFFFFFFFF != 0xFFFFFFFF:
        os.sched_yield()
    assert os.readlink(f"/proc/{rig.agent.pid}/fd/{int(call[1], 16)}") == "anon_inode:[eventpoll]"


def test_a_container_whose_supervisor_is_suspended_is_adopted_as_running(rig):
    rig.start()
    status = rig.launch(sh("exec sleep 600"), gpus=1)
    supervisor = init_of(status).parent()
    supervisor.suspend()
    try:
        rig.kill()
        rig.start()
        assert rig.status(status) == status
    finally:
        supervisor.resume()
