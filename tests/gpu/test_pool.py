"""Discovery, settings and selection, through the real pynvml."""

import asyncio
import os
import select
import subprocess
import sys

import pytest

from asynccontainer import Error, SettingsError
from asynccontainer.gpu import discovery
from asynccontainer.gpu.nvml import client as nvml
from asynccontainer.linux.descriptors import pidfd_open
from tests.gpu.harness import ask, has_nvml, hold, nvml_helpers, pool, workload
from tests.support.driver import GIB, MockGpu

MIXED = [
    MockGpu(name="NVIDIA T4", memory=16 * GIB),
    MockGpu(name="NVIDIA A100-SXM4-40GB", memory=40 * GIB),
    MockGpu(name="NVIDIA A100-SXM4-80GB", memory=80 * GIB),
    MockGpu(name="NVIDIA H100", memory=80 * GIB),
]


@pytest.mark.parametrize(
    ("settings", "indexes"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"nvidia_gpu_devices": "1,2,3"}, [1, 2, 3]),
        ({"resources": "gpus:4.0", "nvidia_gpu_devices": "1,2,3,4"}, [1, 2, 3, 4]),
        ({"resources": "gpus:0"}, []),
    ],
)
async def test_settings_decide_the_pool(start, driver, settings, indexes):
    driver.configure(5)
    found = [(gpu.index, gpu.uuid) for gpu in await pool(start(**settings))]
    assert found == [(index, driver.uuids[index]) for index in indexes]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resources": "gpus:string"}, "unsigned integer"),
        ({"resources": "gpus:4.9"}, "unsigned integer"),
        ({"resources": "gpus:4.0"}, "also give --nvidia-gpu-devices"),
        ({"resources": "gpus:4.0", "nvidia_gpu_devices": "1,2,3"}, "counts must match"),
        ({"nvidia_gpu_devices": "1,2,string"}, "unsigned integer or a UUID"),
        ({"nvidia_gpu_devices": "1,2.0,3"}, "unsigned integer or a UUID"),
        ({"nvidia_gpu_devices": "1,1"}, "GPU 1 is listed twice"),
        ({"nvidia_gpu_devices": f"1,{MIXED[1].uuid}"}, "GPU 1 is listed twice"),
        ({"nvidia_gpu_devices": "0,7"}, "GPU 7 is not in"),
        ({"nvidia_gpu_devices": "GPU-0123456789"}, "GPU-0123456789 is not in"),
        ({"nvidia_driver_root": "/no/such/driver"}, "/no/such/driver"),
        ({"nvidia_driver_root": "/no/such/driver", "resources": "gpus:0"}, "/no/such/driver"),
        ({"isolation": "cgroups/devices"}, "needs the gpu/nvidia isolator"),
    ],
)
async def test_bad_settings_are_refused_with_their_cause(start, driver, settings, message):
    driver.configure(MIXED)
    with pytest.raises(SettingsError, match=message) as refusal:
        await pool(start(**settings))
    assert len(str(refusal.value).splitlines()) <= 2


async def test_a_library_that_cannot_load_is_named(start, driver):
    library = (driver.libraries / "libnvidia-ml.so.1").resolve()
    library.write_bytes(library.read_bytes()[:32])
    with pytest.raises(SettingsError, match=str(library)):
        await pool(start())


async def test_a_host_without_a_driver_has_an_empty_pool(start, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "USUAL_ROOTS", [tmp_path / "empty"])
    isolator = start(nvidia_driver_root=None)
    assert isolator.is_lazy
    assert await pool(isolator) == []
    with pytest.raises(Error, match="No NVIDIA driver was found"):
        await ask(isolator, "all")
    with pytest.raises(SettingsError, match="GPU 0"):
        await pool(start(nvidia_driver_root=None, nvidia_gpu_devices="0"))


async def test_the_usual_places_are_searched(start, driver, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "USUAL_ROOTS", [tmp_path / "empty", driver.root])
    assert [gpu.uuid for gpu in await pool(start(nvidia_driver_root=None))] == driver.uuids


@pytest.mark.parametrize(
    ("request_", "indexes"),
    [
        (2, [0, 1]),
        ("all", [0, 1, 2, 3]),
        ({"devices": [3, MIXED[1].uuid]}, [3, 1]),
        ({"devices": [MIXED[2].uuid[:16].upper()]}, [2]),
        ({"model": "a100", "count": "all"}, [1, 2]),
        ({"min_memory": "80G", "count": 2}, [2, 3]),
        ({"model": "A100", "min_memory": "41G"}, [2]),
    ],
)
async def test_a_request_gets_the_gpus_that_fit_it(start, driver, request_, indexes):
    driver.configure(MIXED)
    assert (await hold(start(), request_)).gpus == [MIXED[index].uuid for index in indexes]


async def test_what_the_pool_could_never_meet_is_refused_with_what_it_has(start, driver):
    driver.configure(MIXED)
    isolator = start(nvidia_gpu_devices="0,1,2")
    for request in [
        4,
        {"devices": [3]},
        {"devices": [0, MIXED[0].uuid]},
        {"devices": [0], "model": "A100"},
        {"model": "H100", "count": "all"},
        {"min_memory": "41G", "count": 2},
    ]:
        with pytest.raises(Error, match=r"1 x NVIDIA T4 with 16 GiB \(index 0\)") as refusal:
            await isolator.check(workload(request))
        assert len(str(refusal.value).splitlines()) == 2


async def test_a_waiter_names_every_gpu_that_could_serve_it_and_no_other(start, driver):
    driver.configure(MIXED)
    isolator = start()
    await hold(isolator, {"devices": [1]})
    _, waiting = await ask(isolator, {"model": "A100", "count": 2})
    assert "2 GPUs of model" in waiting.message
    assert waiting.resources == {f"gpu:{gpu.uuid}" for gpu in MIXED[1:3]}

    behind, passing = workload({"devices": [2]}), workload(2)
    assert "earlier requests" in (await isolator.admit(behind, waiting.resources)).message
    assert await isolator.admit(passing, waiting.resources) is None
    assert passing.gpus == [MIXED[0].uuid, MIXED[3].uuid]


@pytest.mark.parametrize(
    "faults", [{"handle": "lost"}, {"memory": "lost"}, {"minor": "crash"}, {"name": "hang"}]
)
async def test_one_failing_gpu_leaves_the_others_usable(start, driver, faults, monkeypatch):
    if "hang" in faults.values():
        monkeypatch.setattr(nvml, "CALL_DEADLINE", 2)
    driver.configure([MockGpu(), MockGpu(faults=faults), MockGpu(), MockGpu()])
    isolator = start()
    gpus = await pool(isolator)
    assert [gpu.healthy for gpu in gpus] == [True, False, True, True]
    assert (await hold(isolator, "all")).gpus == [driver.uuids[index] for index in (0, 2, 3)]
    with pytest.raises(Error, match=gpus[1].message):
        await ask(isolator, {"devices": [1]})
    assert nvml_helpers() == []


async def test_a_gpu_of_unknown_memory_is_usable_but_meets_no_minimum(start, driver):
    driver.configure([MockGpu(faults={"memory": "not_supported"})])
    isolator = start()
    assert [(gpu.healthy, gpu.memory) for gpu in await pool(isolator)] == [(True, None)]
    assert (await hold(isolator)).gpus == driver.uuids
    with pytest.raises(Error, match="unknown memory"):
        await ask(isolator, {"min_memory": "1G"})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("driver_not_loaded", "module is not loaded"),
        ("version_mismatch", "version mismatch"),
        ("crash", "NVML crashed"),
        ("hang", "did not answer"),
    ],
)
async def test_a_failing_driver_is_named_and_tried_again(
    start, driver, fault, message, monkeypatch
):
    driver.configure(2, init=fault)
    isolator = start()
    with monkeypatch.context() as patch:
        if fault == "hang":
            patch.setattr(nvml, "CALL_DEADLINE", 0.5)
        assert await pool(isolator) == []
        with pytest.raises(Error, match=message):
            await ask(isolator)
    assert nvml_helpers() == []
    driver.configure(2)
    assert (await hold(isolator, 2)).gpus == driver.uuids
    assert not has_nvml(os.getpid())


async def test_a_container_without_gpus_needs_no_nvml_and_gets_nothing(start, driver, tmp_path):
    driver.configure(2, init="hang")
    isolator, plain = start(), workload(0, env={"NVIDIA_VISIBLE_DEVICES": "all"})
    await isolator.recover([])
    await isolator.check(plain)
    await isolator.provision(plain)
    assert await isolator.admit(plain, set()) is None
    assert await isolator.prepare(plain) is None
    await isolator.isolate(plain, os.getpid())
    await isolator.release(plain)
    assert (plain.gpus, plain._stored.states, os.listdir(tmp_path)) == ([], {}, ["driver"])


async def hung_helper(parent=None):
    async with asyncio.timeout(30):
        while not (found := [each for each in nvml_helpers(parent) if has_nvml(each.pid)]):  # noqa: ASYNC110
            await asyncio.sleep(0.01)  # Loading a library sends no event.
    return found[0]


async def test_a_cancelled_discovery_leaves_no_helper(start, driver):
    driver.configure(2, init="hang")
    asking = asyncio.create_task(pool(start()))
    helper = await hung_helper()
    asking.cancel()
    await asyncio.wait([asking])
    assert not helper.is_running()


def test_a_hung_helper_dies_with_its_engine(driver):
    driver.configure(2, init="hang")
    script = (
        "import asyncio, sys; from asynccontainer.gpu.nvml.client import Nvml; "
        "asyncio.run(Nvml(sys.argv[1]).start())"
    )
    library = driver.libraries / "libnvidia-ml.so.1"
    with subprocess.Popen([sys.executable, "-c", script, library]) as engine:
        try:
            pidfd = pidfd_open(asyncio.run(hung_helper(engine.pid)).pid)
            assert not has_nvml(engine.pid)
        finally:
            engine.kill()
    assert select.select([pidfd], [], [], 30)[0]
    os.close(pidfd)


def test_importing_the_isolator_loads_neither_pynvml_nor_elftools():
    script = "import sys, asynccontainer.isolators.gpu; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pynvml", "elftools"} & set(modules)
