"""Accepted work fails only by its own fault. Whatever the host lacks makes it wait."""

import asyncio
import errno
import os
import signal
import subprocess
import sys
from contextlib import aclosing

import psutil
import pytest

from asynccontainer import HostError, LaunchError
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.support.driver import make_driver
from tests.support.probe import Probe, held
from tests.support.site import launch, output, run, sh

ONE_GPU = {"gpus": 1}


@pytest.fixture
def one_gpu(site):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver", gpus=1).root)


async def until_deferred(engine, id):
    async with aclosing(engine.changes(id)) as changes:
        async for status in changes:
            if status.state == "queued" and "waiting for the host" in (status.message or ""):
                return status
    pytest.fail(f"it ended: {status}")


@pytest.mark.usefixtures("one_gpu")
async def test_requests_wait_for_an_absent_volume_and_hold_no_gpu(site, tmp_path):
    source = tmp_path / "data"
    source.mkdir()
    (source / "file").write_text("here")
    reader = sh("cat /data/file", volumes=[f"{source}:/data"], resources=ONE_GPU)
    async with site.engine() as engine:
        holder = await launch(engine, sh("exec sleep 600", resources=ONE_GPU))
        ids = [(await launch(engine, reader)).id for _ in range(3)]
        source.rename(tmp_path / "away")
        await engine.stop(holder.id, 0)
        for id in ids:
            status = await until_deferred(engine, id)
            assert (str(source) in status.message, status.gpus) == (True, [])
        assert (await run(engine, sh("true", resources=ONE_GPU))).exit_code == 0
        (tmp_path / "away").rename(source)
        assert [await output(engine, id) for id in ids] == [b"here"] * 3


@pytest.mark.usefixtures("one_gpu")
async def test_a_request_waits_under_the_next_engine_too_and_can_be_stopped(site, tmp_path):
    source = tmp_path / "data"
    source.mkdir()
    spec = sh("true", volumes=[f"{source}:/data"], resources=ONE_GPU)
    async with site.engine() as engine:
        holder = await launch(engine, sh("exec sleep 600", resources=ONE_GPU))
        first, second = await launch(engine, spec), await launch(engine, spec)
    source.rmdir()
    async with site.engine() as engine:
        await engine.stop(holder.id, 0)
        await until_deferred(engine, first.id)
        assert (await engine.stop(first.id)).reason == "stopped"
        source.mkdir()
        assert (await engine.wait(second.id)).exit_code == 0


@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize("hook", ["provision", "admit", "prepare", "isolate"])
@pytest.mark.parametrize("fault", [HostError("it is away"), OSError(errno.ENOSPC, "it is away")])
async def test_a_hook_that_meets_a_fault_of_the_host_is_tried_again(site, gate, hook, fault):
    is_back = False

    async def fail(name, each):
        if each == hook and not is_back:
            raise fault

    Probe.observer = fail
    async with site.engine() as engine:
        id = (await engine.submit(parse_spec(gate.spec("mark ran")), id=new_id())).id
        assert "it is away" in (await until_deferred(engine, id)).message
        assert held(site) == []
        is_back = True
        status = await engine.wait(id)
    assert (status.exit_code, status.message, status.restarts) == (0, None, 0)
    assert gate.marks == ["ran"]


@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize("limit", [0, 0.5])
async def test_the_queue_timeout_bounds_the_wait_for_the_host(site, limit):
    async def fail(name, hook):
        if hook == "prepare":
            raise HostError("it is away")

    Probe.observer = fail
    async with site.engine() as engine:
        status = (await run(engine, sh("true", queue_timeout=limit))).status
    assert status.reason == "launch_failed"
    assert f"queue_timeout of {limit} s has passed" in status.message
    assert "it is away" in status.message


@pytest.mark.usefixtures("probes")
async def test_what_is_wrong_at_the_submission_fails_at_once(site):
    async def fail(name, hook):
        if hook == "check":
            raise HostError("it is away")

    Probe.observer = fail
    async with site.engine() as engine:
        with pytest.raises(LaunchError, match="it is away"):
            await launch(engine, sh("true"))
        assert await engine.containers(all=True) == []


@pytest.mark.usefixtures("probes")
async def test_a_fault_of_the_host_uses_up_no_restart(site, gate):
    faults = iter([False, True, True])

    async def fail(name, hook):
        if hook == "prepare" and next(faults, False):
            raise HostError("it is away")

    Probe.observer = fail
    async with site.engine() as engine:
        status = (await run(engine, gate.spec("mark ran; exit 1", restart="on-failure:1"))).status
    assert (status.exit_code, status.restarts, gate.marks) == (1, 1, ["ran", "ran"])


@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize("victim", ["init", "supervisor"])
async def test_a_launch_whose_helper_is_killed_is_made_again(site, gate, monkeypatch, victim):
    kills = iter([True])

    async def isolate(self, workload, pid):
        if next(kills, False):
            init = psutil.Process(pid)
            os.kill(pid if victim == "init" else init.ppid(), signal.SIGKILL)
            await asyncio.to_thread(init.wait, 60)

    monkeypatch.setattr(Probe, "isolate", isolate)
    async with site.engine() as engine:
        assert (await run(engine, gate.spec("mark ran"))).exit_code == 0
    assert gate.marks == ["ran"]


async def test_a_shortage_under_the_specs_own_limit_fails_it(site):
    async with site.engine() as engine:
        spec = sh("true", rlimits={"nproc": 0}, user="12345")
        assert (await run(engine, spec)).status.reason == "launch_failed"


FULL_DISK = r"""
    ac() { "$0" -m asynccontainer "$@"; }
    mount -t tmpfs -o size=16m,mode=700 tmpfs "$1"
    ac launch -d --name holder "$2" > /dev/null
    for name in a b c; do ac launch -d --name $name "$3" > /dev/null 2>&1; done
    cat /dev/zero > "$1/big" 2> /dev/null
    ac launch -d "$3" 2> /dev/null; echo $?
    ac stop --grace 0 holder
    for name in a b c; do
        until ac inspect $name | grep -q "waiting for the host\|terminated"; do :; done
    done
    rm "$1/big"
    for name in a b c; do ac wait $name 2> /dev/null; ac logs $name; done
    ac rm holder a b c; ac agent stop
"""


@pytest.mark.needs_root("it mounts a file system")
@pytest.mark.usefixtures("one_gpu")
def test_the_queue_waits_out_a_full_disk_and_new_requests_are_refused(site):
    site.state_dir.mkdir()
    specs = [site.spec_file(sh(each, resources=ONE_GPU)) for each in ("sleep 600", "echo ran")]
    command = [
        "unshare",
        "--mount",
        "bash",
        "-c",
        FULL_DISK,
        sys.executable,
        site.state_dir,
        *specs,
    ]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["125", "ran", "ran", "ran"], done.stderr
