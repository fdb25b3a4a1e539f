"""`gpus`, and the GPU columns of `stats`."""

import json
from datetime import datetime

import pytest

from asynccontainer.gpu.discovery import discover
from asynccontainer.gpu.nvml.sampler import Sampler
from asynccontainer.settings import Settings, sources
from tests.cli.terminal import CTRL_C, on_terminal
from tests.gpu.harness import start_soon
from tests.support.activity import MockProcess
from tests.support.driver import GIB, MockGpu, MockSlice, make_driver
from tests.support.site import launch, run, sh


@pytest.fixture
def driver(site):
    driver = make_driver(site.path / "driver", gpus=2)
    site.settings["nvidia_driver_root"] = str(driver.root)
    return driver


def job(name, gpus, script="exec sleep 600", **fields):
    return sh(script, name=name, resources={"gpus": gpus}, **fields)


def detach(site, spec):
    launched = site.cli("launch", "-d", site.spec_file(spec))
    assert launched.returncode == 0, launched.stderr
    return launched.stdout.strip()


def words(site, *arguments, **options):
    shown = site.cli(*arguments, **options)
    assert shown.returncode == 0, shown.stderr
    return [" ".join(line.split()) for line in shown.stdout.splitlines()]


def test_gpus_shows_use_holders_and_the_queue_in_its_order(site, driver):
    detach(site, job("third", {"share": "1/3", "devices": [0]}))
    detach(site, job("late", 2))
    detach(site, job("urgent", 2, priority=5))
    pid = json.loads(site.cli("inspect", "third").stdout)["pid"]
    driver.occupy(0, [MockProcess(pid, memory=24 * GIB, utilization=70)])

    _, shared, free, _, _, first, second = words(site, "gpus")
    assert shared.startswith("0 Mock H100 ███░░░░░░░ 24/80 GiB ███████░░░ 70% ok third 33.3% for")
    assert free == "1 Mock H100 ░░░░░░░░░░ 0/80 GiB ░░░░░░░░░░ 0% ok free"
    assert (first.split()[2], second.split()[2]) == ("urgent", "late")
    assert "waiting for 2 GPUs" in first
    assert "###......." in words(site, "gpus", env=site.env | {"PYTHONIOENCODING": "ascii"})[1]
    header, row = words(site, "stats", "third")
    assert header.endswith("GPU GPU MEMORY NAME")
    assert row.endswith("70% 24 GiB third")

    with on_terminal(site, "gpus", "--watch") as terminal:
        terminal.expect("70%")
        driver.occupy(0, [MockProcess(pid, utilization=15)])
        terminal.expect("15%")
        terminal.press(CTRL_C)
        assert terminal.finish() == 130
    assert terminal.screen.endswith(b"\x1b[?1049l")
    assert site.cli("gpus", "--watch", "--json").returncode == 2


def test_topology_is_a_matrix_and_slices_stand_beneath_their_device(site, driver):
    far = MockGpu(numa_node=1, cpus=(4, 5, 6, 9), slices=[MockSlice()])
    driver.configure([MockGpu(nvlinks={1: 4}), MockGpu(), far])
    header, first, _, last, *legend = words(site, "gpus", "--topology")
    assert header == "GPU 0 1 2 NUMA CPUS UUID"
    assert first == f"0 - NV4 SYS 0 0 {driver.uuids[0]}"
    assert last == f"2 SYS SYS - 1 4-6,9 {far.uuid}"
    assert [line.partition(":")[0] for line in legend] == ["", "NV#", "SYS"]
    *_, parent, part = words(site, "gpus")
    assert ("free" in parent, part.startswith("2:0 MIG 1g.10gb")) == (False, True)


def test_a_device_with_an_external_process_is_not_shown_as_free(site, driver, process):
    driver.occupy(1, [process.pid])
    assert words(site, "gpus")[2].endswith(f"outside any container, by pid {process.pid} (cat)")


async def test_sharers_are_told_their_own_use(site, driver):
    async with site.engine() as engine:
        a, b = [await launch(engine, job(name, {"share": 0.5})) for name in "ab"]
        uses = [(a.pid, GIB, 10), (b.pid, 3 * GIB, 40), (1, 5 * GIB, 5)]
        processes = [MockProcess(pid, "compute", memory, load) for pid, memory, load in uses]
        driver.occupy(a.gpus[0], processes)
        usages = [await engine.stats(each.id) for each in (a, b)]
    assert [(each.gpu_memory, each.gpu_percent) for each in usages] == [(GIB, 10), (3 * GIB, 40)]


@pytest.mark.parametrize("fault", ["hang", "crash"])
async def test_a_device_that_does_not_answer_leaves_the_others_their_figures(site, driver, fault):
    async with site.engine() as engine:
        driver.occupy(1, memory_used=GIB, utilization=30)
        driver.fail(0, load=fault)
        # On a slow host the round outlasts the first report's patience.
        loads = [None, None]
        while loads == [None, None]:
            loads = [gpu.load_percent for gpu in await engine.gpus()]
        assert loads == [None, 30]


@pytest.mark.parametrize("fault", ["hang", "crash"])
async def test_one_round_goes_on_past_a_device_that_does_not_answer(driver, fault):
    found = await discover(Settings.parse(sources.gather({"nvidia_driver_root": driver.root})))
    driver.occupy(1, utilization=30)
    driver.fail(0, load=fault)
    readings = await Sampler(start_soon).read(found.driver.nvml, found.pool.devices, patience=100)
    assert {uuid: each.utilization for uuid, each in readings.items()} == {driver.uuids[1]: 30}


@pytest.mark.parametrize(("gpus", "weight"), [(2, 2), ({"share": 0.25}, 0.25)])
async def test_gpu_seconds_are_weighted_by_what_was_held(site, driver, gpus, weight):
    async with site.engine() as engine:
        status = (await run(engine, job("job", gpus, "sleep 0.2"))).status
        assert (await run(engine, sh("true"))).status.usage.gpu_seconds is None
    ran = datetime.fromisoformat(status.finished) - datetime.fromisoformat(status.started)
    assert status.usage.gpu_seconds == pytest.approx(weight * ran.total_seconds(), abs=0.005)
    assert (status.usage.gpu_memory, status.usage.gpu_percent) == (None, None)


async def test_gpu_seconds_cover_every_try(site, driver):
    async with site.engine() as engine:
        result = await run(engine, job("job", 1, "sleep 0.2; false", restart="on-failure:2"))
    status = result.status
    last = datetime.fromisoformat(status.finished) - datetime.fromisoformat(status.started)
    assert status.usage.gpu_seconds >= last.total_seconds() + 0.4
