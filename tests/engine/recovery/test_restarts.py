"""Restart policies and events when the agent, a supervisor or the host goes down."""

import json
import os
import random
import signal
from itertools import islice

COUNT = "echo >> /tries; n=$(wc -l < /tries); mark $n; "


def states(rig):
    return [(each["restarts"], each["state"]) for each in rig.client.events(0, follow=False)]


def until_running(rig, restarts):
    events = rig.client.events(0, follow=True)
    next(each for each in events if (each["restarts"], each["state"]) == (restarts, "running"))


def test_a_lost_supervisor_and_a_reboot_lead_to_a_restart(rig, gate):
    rig.start()
    spec = gate.spec(COUNT + "hold up$n; sleep 600", "up1", "up2", "up3", restart="always")
    job = rig.launch(spec, gpus=1)
    gate.open("up1")
    os.kill(rig.supervisor(job).pid, signal.SIGKILL)
    gate.open("up2")
    until_running(rig, 1)

    supervisor = rig.supervisor(rig.status(job))
    rig.kill()
    os.kill(supervisor.pid, signal.SIGKILL)
    supervisor.wait()

    def reboot(record):
        for process in ("supervisor", "init"):
            record["attempt"][process][0] = "an earlier boot"

    rig.edit_record(job, reboot)
    rig.start()
    gate.open("up3")
    status = rig.status(job)
    assert (gate.marks, status["restarts"], status["gpus"]) == (["1", "2", "3"], 2, job["gpus"])
    assert rig.holders() == [job["id"]]


def test_no_try_runs_twice_wherever_the_agent_is_killed(rig, gate):
    rig.start()
    job = rig.launch(gate.spec(COUNT + "exit 1", restart="on-failure:4"), gpus=1)
    chance = random.Random(5)
    for restarts in range(4):
        point = restarts, chance.choice(["isolating", "running", "destroying"])
        events = rig.client.events(0, follow=True)
        next(each for each in events if (each["restarts"], each["state"]) == point)
        events.close()
        rig.kill()
        rig.start()
    assert (rig.wait(job)["restarts"], gate.marks) == (4, ["1", "2", "3", "4", "5"])
    assert [number for number, state in states(rig) if state == "running"] == [0, 1, 2, 3, 4]


def test_a_stop_outlasts_a_crash_within_its_grace(rig, gate):
    rig.start()
    script = "trap 'hold heard' TERM; hold up; while :; do sleep 600 & wait; done"
    job = rig.launch(gate.spec(script, "up", "heard", restart="always"))
    gate.open("up")
    supervisor = rig.supervisor(job)
    stop = rig.site.popen("stop", "--grace", 600, job["id"])
    gate.open("heard")
    rig.wait(rig.launch({"command": ["true"]}))  # Its commits come after that of the stop.
    stop.kill()
    rig.kill()
    os.kill(supervisor.pid, signal.SIGKILL)
    supervisor.wait()
    rig.start()
    status = rig.wait(job)
    assert (status["reason"], status["restarts"]) == ("lost", 0)


def test_a_listener_rides_through_a_kill_with_nothing_lost_or_repeated(rig, gate):
    rig.start()
    job = rig.launch(gate.spec("hold go", "go"))
    listener = rig.site.popen("events", "--json", "--after", 0)
    lines = list(islice(listener.stdout, 5))
    listener.send_signal(signal.SIGSTOP)
    rig.kill()
    rig.start()
    gate.open("go")
    rig.wait(job)
    listener.send_signal(signal.SIGCONT)
    told = [json.loads(line) for line in [*lines, *islice(listener.stdout, 2)]]
    assert [each["number"] for each in told] == list(range(1, 8))
    assert [each["state"] for each in told[4:]] == ["running", "destroying", "terminated"]
