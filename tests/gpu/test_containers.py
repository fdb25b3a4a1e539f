"""Real containers on the mock driver's GPUs. The kernel does the denying."""

import asyncio
import json
import os
from dataclasses import replace

import psutil
import pytest

from tests.gpu.harness import has_nvml
from tests.support.agents import kill_agent
from tests.support.driver import LAYOUTS, MockGpu, make_driver
from tests.support.site import launch, run, sh

# With no driver in the kernel, a node that the cgroup allows gives ENXIO, and any other EPERM.
PROBE = """for node in /mnt/nvidia*; do
    case $( (: < $node) 2>&1 ) in *"not permitted"*) ;; *) echo ${node#/mnt/} ;; esac
done"""
CONTROL = ["nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=2)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


def job(script="exec sleep 600", gpus=1, **fields):
    return sh(script, resources={"gpus": gpus}, **fields)


async def output(engine, spec):
    result = await run(engine, spec)
    assert result.exit_code == 0, (result.status.message, result.stderr)
    return result.stdout.decode()


async def running(engine, id):
    async with asyncio.timeout(30):
        async for status in engine.changes(id):
            if status.state == "running":
                return status
    pytest.fail(f"it never ran: {status}")


def detach(site, spec):
    launched = site.cli("launch", "-d", site.spec_file(spec))
    assert launched.returncode == 0, launched.stderr
    return inspect(site, launched.stdout.strip())


def inspect(site, id):
    return json.loads(site.cli("inspect", id).stdout)


@pytest.mark.needs_root("only root has the device filter")
async def test_a_container_can_open_its_own_gpu_by_minor_and_no_other(site, driver):
    driver.configure([MockGpu(minor=minor) for minor in (2, 3, 0)])
    every_node = [f"{driver.root}/dev:/mnt"]
    async with site.engine() as engine:
        listing = await output(engine, job("stat -c '%n %t:%T' /dev/nvidia[0-9]*", "device=0"))
        assert listing == "/dev/nvidia2 c3:2\n"
        allowed = await output(engine, job(PROBE, "device=0", volumes=every_node))
        assert sorted(allowed.split()) == sorted([*CONTROL, "nvidia2"])
        assert await output(engine, job(PROBE, 0, volumes=every_node)) == ""


@pytest.mark.needs_root("only root has the device filter")
async def test_a_node_that_the_container_makes_itself_is_denied(site, driver):
    script = "for n in 0 1; do mknod /dev/made$n c 195 $n; cat /dev/made$n; done 2>&1; true"
    async with site.engine() as engine:
        said = await output(engine, job(script, "device=0", capabilities={"add": ["MKNOD"]}))
    assert "made1: Operation not permitted" in said
    assert "made0: Operation not permitted" not in said


async def test_without_gpus_there_is_no_node_and_no_volume_whatever_the_environment(site, driver):
    script = "ls /dev | grep nvidia; grep /usr/local/nvidia /proc/mounts; echo $LD_LIBRARY_PATH"
    async with site.engine() as engine:
        spec = job(script, 0, env={"NVIDIA_VISIBLE_DEVICES": "all"})
        assert (await output(engine, spec)).strip() == ""


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_nvidia_smi_lists_the_granted_gpu_for_any_user(site, layout):
    driver = make_driver(site.path / layout, layout=layout)
    async with site.engine(nvidia_driver_root=str(driver.root)) as engine:
        listing = await output(engine, job("nvidia-smi -L", "device=1", user="4321:4321"))
    assert listing == f"GPU 0: Mock H100 (UUID: {driver.uuids[1]})\n"


async def test_the_volume_is_read_only_and_first_on_the_search_paths(site, driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    script = "env; ! touch /usr/local/nvidia/bin/nvidia-smi"
    env = {"LD_LIBRARY_PATH": "/mine", "NVIDIA_VISIBLE_DEVICES": "all"}
    async with site.engine() as engine:
        lines = (await output(engine, job(script, 2, env=env))).splitlines()
        chosen = job("echo $CUDA_VISIBLE_DEVICES", 2, env={"CUDA_VISIBLE_DEVICES": "1"})
        assert await output(engine, chosen) == "1\n"
    inside = dict(line.split("=", 1) for line in lines)
    assert inside["PATH"].startswith("/usr/local/nvidia/bin:")
    assert inside["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64:/mine"
    assert inside["NVIDIA_VISIBLE_DEVICES"] == ",".join(driver.uuids)
    assert "CUDA_VISIBLE_DEVICES" not in inside
    assert not has_nvml(os.getpid())


async def test_a_large_request_is_not_starved_by_small_ones(site, driver):
    async with site.engine() as engine:
        first = await launch(engine, job())
        large, small = await launch(engine, job(gpus=2)), await launch(engine, job())
        assert [(each.state, each.gpus) for each in (large, small)] == [("queued", [])] * 2
        assert "2 GPUs" in large.message
        await engine.stop(first.id, 0)
        assert (await running(engine, large.id)).gpus == driver.uuids
        assert (await engine.status(first.id)).gpus == first.gpus
        await engine.stop(large.id, 0)
        await running(engine, small.id)


async def test_two_engines_share_the_gpus_and_wake_each_other(site, driver):
    other = site.sibling()
    other.settings["nvidia_driver_root"] = str(driver.root)
    async with site.engine() as here, other.engine() as there:
        ours, theirs = await asyncio.gather(launch(here, job()), launch(there, job()))
        assert sorted(ours.gpus + theirs.gpus) == sorted(driver.uuids)
        waiter = await launch(there, job())
        assert waiter.state == "queued"
        await here.stop(ours.id, 0)
        assert (await running(there, waiter.id)).gpus == ours.gpus


async def test_a_killed_agents_gpus_pass_to_another_engine_when_its_container_ends(site, driver):
    other = site.sibling()
    other.settings["nvidia_driver_root"] = str(driver.root)
    agent = other.start_agent()
    orphan = detach(other, job(gpus=2))
    kill_agent(site, agent)
    async with site.engine() as engine:
        waiter = await launch(engine, job())
        assert waiter.state == "queued"
        assert [gpu.containers for gpu in await engine.gpus()] == [[orphan["id"]]] * 2
        os.kill(orphan["pid"], 9)
        taken = await running(engine, waiter.id)
        other.start_agent()
        assert detach(other, job(gpus={"devices": taken.gpus}))["state"] == "queued"


def test_a_held_gpu_is_not_granted_again_after_a_crash(site, driver):
    agent = site.start_agent()
    holder = detach(site, job())
    kill_agent(site, agent)
    agent = site.start_agent()
    second, third = detach(site, job()), detach(site, job())
    assert inspect(site, holder["id"]) == holder
    assert holder["gpus"] + second["gpus"] == driver.uuids
    assert (third["state"], third["gpus"]) == ("queued", [])
    assert not has_nvml(agent.pid)


async def test_gpus_are_followed_by_uuid_when_indexes_and_minors_change(site, driver):
    driver.configure([a := MockGpu(minor=0), b := MockGpu(minor=1), c := MockGpu(minor=2)])
    async with site.engine() as engine:
        holder = await launch(engine, job(gpus="device=1"))
    driver.configure([b, c])
    async with site.engine() as engine:
        assert [gpu.containers for gpu in await engine.gpus()] == [[holder.id], []]
        assert (await run(engine, job("true"))).status.gpus == [c.uuid]
        await engine.stop(holder.id, 0)
    driver.configure([replace(gpu, minor=minor) for minor, gpu in enumerate([c, b, a])])
    async with site.engine() as engine:
        for minor, uuid in enumerate(driver.uuids):
            listing = await output(engine, job("ls /dev/nvidia[0-9]*", {"devices": [uuid]}))
            assert listing == f"/dev/nvidia{minor}\n"


@pytest.mark.parametrize("fault", ["driver_not_loaded", "crash"])
async def test_a_holder_runs_on_when_its_gpu_leaves_the_pool(site, driver, fault):
    async with site.engine() as engine:
        holder = await launch(engine, job())
    driver.configure(driver.gpus, init=fault)
    async with site.engine() as engine:
        assert await engine.gpus() == []
        assert await engine.status(holder.id) == holder
        driver.configure(driver.gpus)
        assert (await run(engine, job("true"))).status.gpus == driver.uuids[1:]


def test_without_the_isolator_no_process_loads_nvml(site, driver):
    del site.settings["nvidia_driver_root"]
    agent = site.start_agent("--isolation", "cgroups/devices")
    assert json.loads(site.cli("gpus", "--json").stdout) == []
    refused = site.cli("launch", site.spec_file(job("true")))
    assert (refused.returncode, "gpu/nvidia" in refused.stderr) == (125, True)
    assert site.cli("launch", site.spec_file(sh("true"))).returncode == 0
    family = [agent, *psutil.Process(agent.pid).children()]
    assert not any(has_nvml(process.pid) for process in family)
