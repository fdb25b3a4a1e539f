"""Root makes the stand-in's device nodes, as on a real host."""

import os
import signal
import sys

import pytest

from tests.auth.userns.helpers import detach, lines
from tests.cli.helpers import ask
from tests.support.agents import kill_agent
from tests.support.driver import make_driver
from tests.support.gate import Watched
from tests.support.site import init_of, sh


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=2)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


def test_a_container_has_its_own_gpu_and_the_others_are_absent(site, driver):
    script = "stat -c '%n %t:%T' /dev/nvidia[0-9]*; nvidia-smi -L; ! mknod /tmp/other c 195 0"
    fields = {"resources": {"gpus": "device=1"}, "capabilities": {"add": ["MKNOD"]}}
    for user in ("0", "1000"):
        assert lines(site, sh(script, user=user, **fields)) == [
            "/dev/nvidia1 c3:1",
            f"GPU 0: Mock H100 (UUID: {driver.uuids[1]})",
        ]
    assert lines(site, sh("echo /dev/nvidia*")) == ["/dev/nvidia*"]


def test_running_and_queued_work_outlives_the_agent(site, driver, gate):
    agent = site.start_agent()
    one = {"resources": {"gpus": 1}}
    stays = detach(site, gate.spec("echo one; hold a; echo two; exit 3", "a", **one))
    ends = detach(site, gate.spec("hold b; echo away; exit 4", "b", **one))
    queued = detach(site, gate.spec("mark ran; exit 5", resources={"gpus": 2}))
    assert stays["gpus"] + ends["gpus"] == driver.uuids
    supervisor = Watched(init_of(ends).ppid())
    kill_agent(site, agent)
    gate.open("b")
    supervisor.wait()
    site.start_agent()

    assert ask(site, "inspect", stays["id"]) == stays
    assert [gpu["containers"] for gpu in ask(site, "gpus")] == [[stays["id"]], []]
    assert ask(site, "inspect", queued["id"])["state"] == "queued"
    gate.open("a")
    assert [site.cli("wait", each["id"]).returncode for each in (stays, ends, queued)] == [3, 4, 5]
    assert [site.cli("logs", each["id"]).stdout for each in (stays, ends)] == [
        "one\ntwo\n",
        "away\n",
    ]
    assert gate.marks == ["ran"]


def test_a_new_agent_can_kill_a_container_of_the_last_one(site, driver):
    agent = site.start_agent()
    holder = detach(site, sh("sleep 600 & wait", user="1000", resources={"gpus": 2}))
    init = Watched(holder["pid"])
    kill_agent(site, agent)
    assert site.cli("rm", "-f", holder["id"]).returncode == 0
    assert init.has_ended()
    assert len(lines(site, sh("nvidia-smi -L", resources={"gpus": 2}))) == 2


def test_a_gpu_passes_on_only_when_a_container_that_lost_its_supervisor_has_ended(site, driver):
    holder = detach(site, sh("exec sleep 600", user="1000", resources={"gpus": 2}))
    waiter = detach(site, sh("exit 6", resources={"gpus": 1}))
    init = Watched(holder["pid"])
    os.kill(init_of(holder).ppid(), signal.SIGKILL)
    assert site.cli("wait", waiter["id"]).returncode == 6
    assert init.has_ended()


def test_a_container_whose_record_is_gone_is_ended_and_its_gpus_are_free(site, driver):
    init = Watched(detach(site, sh("exec sleep 600", resources={"gpus": 2}))["pid"])
    site.cli("agent", "stop")
    forget = (
        "import sqlite3, sys\n"
        "with sqlite3.connect(sys.argv[1]) as database: database.execute('DELETE FROM containers')"
    )
    site.account.run(sys.executable, "-c", forget, site.state_dir / "state.db", check=True)
    assert [gpu["containers"] for gpu in ask(site, "gpus")] == [[], []]
    assert init.has_ended()
