"""Real containers that share the mock driver's GPUs, through the agent."""

import json

import pytest

from tests.gpu.test_containers import detach, inspect, job
from tests.support.agents import kill_agent
from tests.support.driver import make_driver


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=2)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


def test_shares_still_add_up_after_the_agent_is_killed(site, driver):
    agent = site.start_agent()
    first = detach(site, job(gpus={"share": 0.7}))
    kill_agent(site, agent)
    site.start_agent()
    later = [detach(site, job(gpus={"share": share})) for share in (0.4, 0.3, 0.7)]
    one, other = ([uuid] for uuid in driver.uuids)
    assert [each["gpus"] for each in (first, *later)] == [one, other, one, []]
    assert "a share of 7/10" in inspect(site, later[2]["id"])["message"]
    pool = json.loads(site.cli("gpus", "--json").stdout)
    assert [len(gpu["containers"]) for gpu in pool] == [2, 1]


def test_a_request_that_needs_a_drained_gpu_holds_nobody_up(site, driver):
    site.start_agent()
    detach(site, job(gpus={"share": 0.5}))
    both = detach(site, job(gpus=2))
    assert both["state"] == detach(site, job(gpus={"share": 0.1}))["state"] == "queued"
    assert site.cli("gpus", "drain", "1").returncode == 0
    passing = site.cli("launch", site.spec_file(job("true", {"share": 0.1}, queue_timeout=30)))
    assert passing.returncode == 0, passing.stderr
    assert "GPU 1 is drained" in inspect(site, both["id"])["message"]
