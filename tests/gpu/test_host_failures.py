"""What the host does wrong may pass, so it is a HostError, and costs no holder its GPUs."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from asynccontainer.errors import Error, HostError
from tests.gpu.harness import admitted, ask, hold, pool, workload
from tests.gpu.leases.test_leases import full_disk
from tests.gpu.test_acceptance import accepted, granted


@pytest.mark.parametrize("fault", ["crash", "version_mismatch", "driver_not_loaded"])
@pytest.mark.parametrize("devices", [None, "0,1"])
async def test_an_accepted_request_outlasts_a_driver_that_fails(start, driver, fault, devices):
    request = await accepted(start(nvidia_gpu_devices=devices), "all")
    driver.configure(driver.gpus, init=fault)
    later = start(nvidia_gpu_devices=devices)
    with pytest.raises(HostError):
        await later.check(request)
    driver.configure(driver.gpus)
    assert await granted(later, request) == driver.uuids


async def test_a_gpu_whose_helper_crashed_is_tried_again_for_a_request_that_waits(start, driver):
    request, sound = await accepted(start(), 2), driver.gpus
    driver.configure([sound[0], replace(sound[1], faults={"minor": "crash"})])
    later = start()
    assert [gpu.healthy for gpu in await pool(later)] == [True, False]
    driver.configure(sound)
    assert await granted(later, request) == driver.uuids


async def test_a_driver_whose_files_are_away_is_the_hosts_failure(start, driver):
    isolator = start()
    holder = await hold(isolator)
    shutil.rmtree(driver.libraries)
    with pytest.raises(HostError, match="libnvidia-ml"):
        await isolator.prepare(holder)


async def test_a_full_disk_under_the_volume_or_the_leases_passes(start, driver, tmp_path):
    isolator = start()
    request = await accepted(isolator)
    with full_disk(), pytest.raises(HostError, match="cannot keep GPU leases"):
        await isolator.admit(request, set())
    isolator.host.folder.parent.mkdir()
    isolator.host.folder.touch()
    with pytest.raises(HostError, match="cannot gather the driver's files"):
        await isolator.provision(request)
    isolator.host.folder.unlink()
    assert await granted(isolator, request) == driver.uuids[:1]


async def test_a_gpu_that_fails_between_grant_and_start_is_exchanged(start, driver, process):
    isolator = start()
    holder = await hold(isolator)
    driver.watchers(0)
    driver.xid(0, 79)
    await asyncio.wait_for(isolator.watch(holder), 30)
    for hook in (isolator.prepare(holder), isolator.isolate(holder, process.pid)):
        with pytest.raises(HostError, match="GPU 0 became faulty"):
            await hook
    await isolator.release(holder)
    assert await granted(isolator, holder) == driver.uuids[1:]


@pytest.mark.parametrize(
    ("gpus", "env"), [(3, {}), ({"model": "T4"}, {}), (1, {"NVIDIA_REQUIRE_CUDA": "cuda>=99"})]
)
async def test_what_no_gpu_of_the_pool_can_give_is_the_requests_own_failure(start, gpus, env):
    with pytest.raises(Error) as failure:
        await granted(start(), workload(gpus, env=env))
    assert not isinstance(failure.value, HostError)


@pytest.mark.parametrize("salvaged", ["nothing", "gpus", "half a state"])
async def test_a_container_whose_record_is_damaged_keeps_its_gpus(start, driver, process, salvaged):
    before = start(engine_id="same")
    holder = await hold(before, 2)
    await before.isolate(holder, process.pid)
    await before.close()
    placeholder = replace(workload(0), id=holder.id, pid=process.pid)
    if salvaged == "gpus":
        placeholder.gpus = holder.gpus
        shutil.rmtree(before.host.settings.lease_dir)
    elif salvaged == "half a state":
        placeholder._stored.states = {before.name: {"reserved": True, "share": 7, "accepted": []}}
    after = start(engine_id="same")
    await after.recover([placeholder])
    assert sorted(placeholder.gpus) == sorted(driver.uuids)
    assert (await ask(after))[1]
    assert (await ask(start()))[1]
    process.kill()
    process.wait()
    await after.cleanup(placeholder)
    await after.release(placeholder)
    assert (await hold(start(), 2)).gpus == driver.uuids


async def test_leases_hold_the_gpus_of_a_record_that_has_lost_its_pid(start, driver, process):
    before = start(engine_id="same")
    holder = await hold(before, 2)
    await before.isolate(holder, process.pid)
    await before.close()
    after = start(engine_id="same")
    await after.recover([holder])
    await after.release(holder)
    waiter, waiting = await ask(after)
    assert waiting
    process.kill()
    assert await admitted(after, waiter) == driver.uuids[:1]


async def test_a_request_that_is_bound_to_no_pool_waits_out_a_programs(start):
    queued, operators = workload(1), start()
    settings = operators.host.settings
    own = replace(settings, nvidia_gpu_devices=(0,))
    programs = type(operators)(replace(operators.host, settings=own, operator_settings=settings))
    await programs.recover([queued])
    with pytest.raises(HostError, match="program's own choice of GPUs"):
        await programs.check(queued)
    await programs.close()
    await operators.recover([queued])
    assert await granted(operators, queued)
