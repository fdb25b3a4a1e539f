"""Restart policies, through `Containerizer` and `connect`."""

import asyncio
from contextlib import aclosing

import pytest

from asynccontainer import Containerizer, LaunchError
from asynccontainer.engine import restarts
from tests.support.driver import make_driver
from tests.support.site import sh

# Prints the number of its try, which it keeps in the writable layer.
COUNT = "echo >> /tries; n=$(wc -l < /tries); echo $n; "


async def until(engine, **wanted):
    async with aclosing(engine.events(0)) as events:
        async for event in events:
            if all(getattr(event, key) == value for key, value in wanted.items()):
                break


async def test_on_failure_tries_again_with_the_same_files_and_log(engine):
    result = await engine.run(sh(COUNT + "[ $n = 3 ]", restart="on-failure"))
    assert (result.stdout, result.exit_code, result.status.restarts) == (b"1\n2\n3\n", 0, 2)

    result = await engine.run(sh(COUNT + "exit 7", restart="on-failure:1"))
    assert (result.stdout, result.exit_code, result.status.restarts) == (b"1\n2\n", 7, 1)


async def test_a_command_that_never_ran_is_not_tried_again(engine):
    with pytest.raises(LaunchError) as failure:
        await engine.run({"command": ["/no/such"], "restart": "always"})
    assert failure.value.status.restarts == 0


async def test_always_backs_off_and_a_stop_in_the_pause_ends_it_for_good(engine):
    job = await engine.launch(sh("true", restart="always"))
    await until(engine, state="queued", restarts=3)
    waiting, stopped = await job.status(), await job.stop()
    if stopped.restarts == 3:  # Unless this test was held up for the whole pause.
        assert waiting.message == "restarting after a pause of 0.8 s (exit code 0)"
        assert stopped.exit_code == 0
    assert (stopped.state, stopped.started is None) == ("terminated", False)


async def test_kill_is_a_failure_and_stop_and_remove_are_final(engine):
    job = await engine.launch(sh("sleep 600", restart="on-failure"))
    await job.kill()
    await until(engine, state="running", restarts=1)
    status = await job.stop(0)
    assert (status.reason, status.restarts) == ("stopped", 1)

    job = await engine.launch(sh("exit 1", restart="always"))
    await job.remove(force=True)
    assert await engine.list() == []


async def test_the_gpu_is_kept_after_an_attempt_that_was_no_crash(site, gate, monkeypatch):
    monkeypatch.setattr(restarts, "_CRASH_LOOP_SECONDS", 0)
    driver = make_driver(site.path / "driver", gpus=1)
    one = {"resources": {"gpus": 1}}
    script = COUNT + "[ $n = 1 ] && hold go; mark try$n; [ $n = 3 ]"
    async with Containerizer(**site.settings, nvidia_driver_root=str(driver.root)) as engine:
        await engine.launch(gate.spec(script, "go", restart="on-failure", **one))
        rival = await engine.launch(gate.spec("mark rival", priority=9, **one))
        await asyncio.to_thread(gate.open, "go")
        await rival.wait()
    assert gate.marks == ["try1", "try2", "try3", "rival"]


async def test_an_agent_takes_over_what_may_restart(site, gate):
    script = COUNT + "hold go$n; [ $n = 2 ]"
    async with Containerizer(**site.settings) as engine:
        job = await engine.launch(gate.spec(script, "go1", "go2", restart="on-failure"))
    await asyncio.to_thread(gate.open, "go1")
    await asyncio.to_thread(gate.open, "go2")  # With no client to start an agent.
    assert site.cli("wait", job.id).returncode == 0


async def test_a_run_keeps_its_output_if_a_later_try_cannot_start(engine, site):
    (folder := site.path / "v").mkdir()
    (folder / "once").write_text("#!/bin/sh\necho ran; rm /v/once; exit 1")
    (folder / "once").chmod(0o755)
    spec = {"command": ["/v/once"], "volumes": [f"{folder}:/v"], "restart": "on-failure:1"}
    result = await engine.run(spec)
    assert (result.stdout, result.status.reason) == (b"ran\n", "launch_failed")
