"""What the helper learns from NVML, and how it is replaced."""

import asyncio

import pynvml
import pytest

from asynccontainer.gpu.devices import Link, Pcie
from asynccontainer.gpu.discovery import discover
from asynccontainer.gpu.nvml.client import Nvml, NvmlError
from asynccontainer.gpu.nvml.sampler import GpuProcess, Sample, sample
from asynccontainer.settings import Settings, sources
from tests.gpu.harness import nvml_helpers
from tests.support.driver import GIB, MockGpu, MockProcess, MockSlice


@pytest.fixture
async def nvml(driver):
    nvml = Nvml(driver.libraries / "libnvidia-ml.so.1")
    yield nvml
    await nvml.close()


async def discovered(driver):
    return await discover(Settings.parse(sources.gather({"nvidia_driver_root": driver.root})))


async def test_discovery_gives_each_devices_place_links_and_kind(driver):
    driver.cuda_version = "12.10"
    far = MockGpu(numa_node=1, cpus=[2, 70], nvswitch=18, brand="geforce_rtx")
    driver.configure(
        [
            MockGpu(pcie_switch=0, nvlinks={1: 4}, compute_capability=(8, 6)),
            MockGpu(pcie_switch=0),
            MockGpu(nvswitch=12),
            far,
            MockGpu(faults={"topology": "not_supported", "mig": "not_supported"}),
        ]
    )
    found = await discovered(driver)
    a, b, c, d, plain = found.pool.devices
    assert found.cuda_version == "12.10"
    assert (a.bus_id, a.brand, a.compute_capability) == ("0000:1a:00.0", "nvidia", (8, 6))
    assert (d.numa_node, d.cpus, d.brand) == (1, (2, 70), "geforcertx")
    assert a.links[b.uuid] == b.links[a.uuid] == Link(nvlinks=4, pcie=Pcie.SWITCH)
    assert a.links[c.uuid] == Link(pcie=Pcie.NUMA_NODE)
    assert d.links[c.uuid] == Link(nvlinks=12, nvswitch=True, pcie=Pcie.SYSTEM)
    assert (plain.grantable, plain.numa_node, plain.links[a.uuid]) == (True, None, Link())


async def test_a_helper_that_is_killed_costs_the_pool_no_gpu(driver, monkeypatch):
    exchange, seen = Nvml._exchange, set()

    async def kill_at_each_first_call(self, call):
        if call[0] not in seen:
            seen.add(call[0])
            self._helper.kill()
        return await exchange(self, call)

    monkeypatch.setattr(Nvml, "_exchange", kill_at_each_first_call)
    devices = (await discovered(driver)).pool.devices
    assert [device.uuid for device in devices if device.grantable and device.links] == driver.uuids


async def test_a_sample_follows_memory_load_and_processes(driver, nvml):
    part = MockSlice()
    driver.configure([MockGpu(), MockGpu(), MockGpu(slices=[part])])
    busy, lost, _ = driver.uuids
    assert await sample(nvml, [busy]) == {busy: Sample(memory_used=0, utilization=0, processes=())}
    both = [MockProcess(7, kind, GIB, 30) for kind in ("compute", "graphics")]
    driver.occupy(busy, [*both, MockProcess(8, "mps", None)], 3 * GIB, 40)
    driver.occupy(part.uuid, [9])
    driver.lose(lost)
    now = await sample(nvml, [busy, lost, part.uuid])
    computing = GpuProcess(pid=7, kind="compute", memory=GIB, utilization=30)
    client = GpuProcess(pid=8, kind="mps", utilization=0)
    assert now[busy] == Sample(memory_used=3 * GIB, utilization=40, processes=(computing, client))
    assert now[lost] == Sample(problem=str(pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)))
    inside = GpuProcess(pid=9, kind="compute", memory=GIB)
    assert now[part.uuid] == Sample(memory_used=GIB, processes=(inside,))


async def test_a_call_after_a_crash_gets_a_new_helper(driver, nvml):
    driver.fail(1, processes="crash")
    driver.occupy(0, range(1, 2001))  # More than a stream's usual line.
    good, bad = driver.uuids
    with pytest.raises(NvmlError, match="NVML crashed"):
        await sample(nvml, [bad])
    assert len((await sample(nvml, [good]))[good].processes) == 2000
    assert len(nvml_helpers()) == 1


@pytest.mark.parametrize("started", [False, True])
async def test_a_cancelled_call_leaves_no_helper(driver, nvml, started):
    if started:
        await nvml.start()
    driver.fail(0, memory="hang")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sample(nvml, driver.uuids), 0.2)
    assert nvml_helpers() == []
