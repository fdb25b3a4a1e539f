"""Faults and draining, with real containers and the command line."""

import json

import pytest

from tests.gpu.test_containers import detach, inspect, job, running
from tests.support.agents import kill_agent
from tests.support.driver import make_driver
from tests.support.site import launch, run


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=2)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


def listed(site, field):
    return [gpu[field] for gpu in json.loads(site.cli("gpus", "--json").stdout)]


async def test_a_restart_after_a_fault_lands_on_another_device(site, driver):
    async with site.engine() as engine:
        id = (await launch(engine, job(restart="on-failure"))).id
        [first] = (await running(engine, id)).gpus
        driver.xid(first, 79)
        async for status in engine.changes(id):
            if status.state == "running" and status.restarts:
                break
        assert {first, *status.gpus} == set(driver.uuids)


async def test_a_containers_process_is_not_external(site, driver):
    async with site.engine() as engine:
        holder = await running(engine, (await launch(engine, job(gpus={"share": 0.5}))).id)
        for gpu in driver.uuids:
            driver.occupy(gpu, [holder.pid])
        assert (await run(engine, job("true", {"share": 0.5}, queue_timeout=20))).exit_code == 0


def test_the_next_agent_watches_the_holders_and_keeps_the_taints(site, driver):
    agent = site.start_agent()
    id = detach(site, job(gpus="device=1"))["id"]
    helpers = driver.watchers(1)
    kill_agent(site, agent)
    agent = site.start_agent()
    driver.watched(1, helpers)
    driver.xid(1, 48)
    site.cli("wait", id)
    status = inspect(site, id)
    assert status["reason"] == "gpu_fault"
    assert "GPU 1 is faulty (Xid 48" in status["message"]
    assert site.cli("gpus", "drain", "0").stdout == "0\n"
    kill_agent(site, agent)
    site.start_agent()
    assert (listed(site, "healthy"), listed(site, "drained")) == ([True, False], [True, False])
    waiter = detach(site, job("true"))
    assert "GPU 0 is drained; GPU 1 is faulty (Xid 48" in waiter["message"]
    refused = site.cli("gpus", "resume", "0", "7")
    assert (refused.returncode, listed(site, "drained")) == (1, [True, False])
    assert "GPU '7' is not in the pool" in refused.stderr
    assert "say which GPUs" in site.cli("gpus", "resume").stderr
    assert site.cli("gpus", "resume", driver.uuids[1][:12]).returncode == 0
    site.cli("wait", waiter["id"])
    assert inspect(site, waiter["id"])["gpus"] == driver.uuids[1:]


def test_a_restart_does_not_keep_a_device_that_has_left_the_pool(site, driver):
    site.start_agent()
    script = "until [ -e /mnt/end ]; do sleep 0.02; done; exit 3"
    (mail := site.path / "mail").mkdir()
    spec = job(script, {"share": 0.5}, restart="on-failure:1", volumes=[f"{mail}:/mnt"])
    status = detach(site, spec)
    [first] = status["gpus"]
    site.cli("gpus", "drain", first)
    (mail / "end").touch()
    site.cli("wait", status["id"])
    ended = inspect(site, status["id"])
    assert (ended["exit_code"], ended["restarts"]) == (3, 1)
    assert {first, *ended["gpus"]} == set(driver.uuids)
    assert listed(site, "containers") == [[], []]
