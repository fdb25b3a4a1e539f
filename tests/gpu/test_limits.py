"""CPU affinity, the cap on GPU memory, and what the status says of each mode."""

import asyncio
import os
from pathlib import Path

import pytest

from asynccontainer.errors import Error
from asynccontainer.gpu.devices import Device
from asynccontainer.isolators.gpu import limits
from asynccontainer.linux.cgroups import find_hierarchies
from asynccontainer.spec.cpusets import parse_list
from tests.gpu.harness import workload
from tests.support.driver import make_driver
from tests.support.site import first_output, launch, run, sh

NEAR = {"gpus": {"cpu_affinity": True}}
LISTING = "drm/0000:03:00.0/vram0 max\nnvidia/00000000:1A:00.0/vidmem max\n"


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=1)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


@pytest.mark.needs_root("a user seldom has the cpuset controller")
def test_the_command_and_execs_cannot_leave_the_cpus_of_the_gpus_node(site, driver, monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    monkeypatch.setattr(limits, "_cpus_by_node", lambda: {0: {cpu}})  # A host of small nodes.
    script = "taskset -p ffffffff $$ >/dev/null; grep _allowed_list /proc/self/status"
    expected = f"Cpus_allowed_list:\t{cpu}\nMems_allowed_list:\t0\n"

    async def start():
        async with site.engine() as engine:
            id = (await launch(engine, sh(f"{script}; exec sleep 600", resources=NEAR))).id
            return id, await first_output(engine, id)

    id, printed = asyncio.run(start())
    assert printed.decode() == expected
    inside = site.cli("exec", id, "sh", "-c", script)
    assert inside.stdout == expected, inside.stderr


@pytest.mark.needs_root("a user seldom has the cpuset controller")
async def test_a_node_that_containers_may_not_use_is_refused(site, driver, monkeypatch):
    async with site.engine() as engine:
        assert (await run(engine, sh("true", resources=NEAR))).exit_code == 0
        monkeypatch.setattr(limits, "_cpus_by_node", lambda: {0: {9000, 9001, 9005}})
        status = (await run(engine, sh("true", resources=NEAR))).status
    assert status.reason == "launch_failed"
    assert "CPUs are 9000-9001,9005, but containers may use only" in status.message


def test_a_devices_node_is_the_stated_one_or_that_of_its_cpus_or_the_only_one():
    host = {0: parse_list("0-1,4\n"), 1: parse_list("2-3\n"), 2: set()}
    assert limits.nodes_of(Device(index=0, numa_node=1), host) == {1}
    assert limits.nodes_of(Device(index=0, cpus=(4,)), host) == {0}
    assert limits.nodes_of(Device(index=0, numa_node=2, cpus=(3,)), host) == {1}
    assert limits.nodes_of(Device(index=0), {0: {0}}) == {0}
    with pytest.raises(Error, match="does not say on which NUMA node GPU 0 is"):
        limits.nodes_of(Device(index=0), host)


async def test_a_memory_cap_is_refused_where_nothing_would_enforce_it(site, driver):
    lists = [Path(each.top, "dmem.capacity") for each in find_hierarchies()]
    if any(each.exists() and limits.regions(each.read_text()) for each in lists):
        pytest.skip("this host can cap GPU memory")
    async with site.engine() as engine:
        status = (await run(engine, sh("true", resources={"gpus": {"memory": "1G"}}))).status
    assert status.reason == "launch_failed"
    assert status.message.startswith("cannot enforce resources.gpus.memory: ")
    assert "dmem" in status.message


def test_the_cap_names_the_gpus_region_as_the_driver_spells_it(tmp_path):
    (tmp_path / "dmem.max").write_text(LISTING)
    with pytest.raises(Error, match=r"has not registered the GPU at 0000:03:00\.0"):
        limits.cap_memory(str(tmp_path), "0000:03:00.0", 1 << 30)
    limits.cap_memory(str(tmp_path), "0000:1a:00.0", 1 << 30)
    assert (tmp_path / "dmem.max").read_text().startswith(f"{LISTING.split()[2]} {1 << 30}")


@pytest.mark.parametrize(
    ("gpus", "held", "expected"),
    [
        (2, [], "whole exclusive exclusive"),
        ({"share": 0.5}, [], "time_sliced none none"),
        ({"share": 0.5, "memory": "1G"}, [], "time_sliced none enforced"),
        ({"share": 0.5, "mps": True}, [], "mps cooperative cooperative"),
        ({"mig": "1g.10gb"}, [], "mig enforced enforced"),
        (1, ["MIG-1"], "mig enforced enforced"),
    ],
)
def test_the_status_says_what_is_enforced(gpus, held, expected):
    assert list(workload(gpus).spec.resources.gpus._limits(held).values()) == expected.split()
