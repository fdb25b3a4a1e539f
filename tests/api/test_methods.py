"""What `Containerizer` and `connect()` both promise."""

import asyncio
import hashlib
import os
import signal

import pytest

from asynccontainer import Error, LaunchError, NotFoundError, SettingsError, Spec, SpecError
from tests.support.driver import make_driver
from tests.support.site import sh

SLEEP = {"command": ["sleep", "600"]}


async def output(container, **options):
    return b"".join([chunk.data async for chunk in container.logs(**options)])


async def test_run_gives_the_code_and_both_streams_and_keeps_nothing(engine, site):
    result = await engine.run(sh("echo out; echo err >&2; exit 3"))
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"out\n", b"err\n")
    assert (result.status.state, result.status.reason) == ("terminated", "exited")
    assert await engine.list(all=True) == []

    results = await asyncio.gather(*(engine.run(sh(f"echo {n}")) for n in range(20)))
    assert [int(result.stdout) for result in results] == list(range(20))

    late = await engine.run(Spec.load(site.spec_file(SLEEP | {"timeout": 0.05})))
    assert late.status.reason == "timeout"


@pytest.mark.needs_cgroup("cpu", "memory")
async def test_a_spec_means_the_same_either_way(engine, site, monkeypatch):
    (site.path / "día").write_text("mine\n")
    monkeypatch.chdir(site.path)
    spec = sh(
        "cat /in; echo $WORD; ulimit -n",
        volumes=["día:/in:ro"],
        env={"WORD": "日本語"},
        rlimits={"nofile": 99},
        resources={"memory": "64M", "cpus": 0.5},
        labels={"team": "é"},
    )
    result = await engine.run(spec)
    assert result.stdout.decode() == "mine\n日本語\n99\n"
    assert result.status.labels == {"team": "é"}


async def test_a_launched_container_can_be_found_signalled_stopped_and_removed(engine):
    script = "trap 'echo hup' HUP; echo up; while :; do sleep 600 & wait; done"
    job = await engine.launch(sh(script, name="job"))
    assert (await job.status()).state == "running"
    assert [(await engine.get(ref)).id for ref in ("job", job.id[:6])] == [job.id] * 2
    assert [status.name for status in await engine.list()] == ["job"]

    chunks = job.logs(follow=True)
    assert (await anext(chunks)).data == b"up\n"
    await job.kill("hup")
    assert (await anext(chunks)).data == b"hup\n"
    with pytest.raises(Error):
        await job.remove()

    stopped = await job.stop()
    assert (stopped.reason, stopped.exit_code) == ("stopped", 143)
    assert [chunk async for chunk in chunks] == []
    assert await job.wait() == stopped
    assert (await engine.list(), await engine.list(all=True)) == ([], [stopped])
    assert (await output(job), await output(job, tail=1)) == (b"up\nhup\n", b"hup\n")

    await job.remove()
    with pytest.raises(NotFoundError):
        await job.status()


async def test_open_removes_its_container_however_the_block_ends(engine):
    async with engine.open(SLEEP) as box:
        pid = (await box.status()).pid
    assert not os.path.exists(f"/proc/{pid}")

    with pytest.raises(ZeroDivisionError):
        async with engine.open(SLEEP):
            raise ZeroDivisionError

    async with engine.open(SLEEP) as box:
        await box.kill(signal.SIGKILL)
        assert (await box.wait()).exit_code == 137
        await box.remove()
    assert await engine.list(all=True) == []


async def test_a_slow_reader_gets_all_that_was_printed_just_before_exit(engine, site):
    data = os.urandom(64 << 20)
    (site.path / "data").write_bytes(data)
    job = await engine.launch({"command": ["cat", "/data"], "volumes": [f"{site.path}/data:/data"]})
    digest, length = hashlib.sha256(), 0
    async for chunk in job.logs(follow=True):
        if not length:
            await job.wait()  # The reader falls behind by all the rest.
        digest.update(chunk.data)
        length += len(chunk.data)
    assert (length, digest.digest()) == (len(data), hashlib.sha256(data).digest())


async def test_bad_requests_raise_plain_errors_and_leave_nothing(engine):
    async def enter(spec):
        async with engine.open(spec):
            pytest.fail("the block must not begin")

    for start in (engine.run, engine.launch, enter):
        with pytest.raises(SpecError, match="comand"):
            await start({"comand": "true"})
        with pytest.raises(LaunchError, match="no-such-program") as caught:
            await start({"command": ["no-such-program"]})
        assert caught.value.status.exec_error == "not_found"
        with pytest.raises((SpecError, LaunchError), match="GPU"):
            await start(sh("true", resources={"gpus": 99}))
    with pytest.raises(NotFoundError, match="nobody"):
        await engine.get("nobody")

    async with engine.open(SLEEP) as box:
        for call in (box.stop(-1), box.kill("NOPE"), box.kill(0), output(box, tail=-1)):
            with pytest.raises(Error, match=r"grace|signal|tail"):
                await call
        with pytest.raises(Error, match="text"):
            await engine.get(box)
        assert (await box.status()).state == "running"
    assert await engine.list(all=True) == []


async def test_bad_settings_raise_on_entry(site, way_in):
    with pytest.raises(SettingsError, match="state_dir"):
        way_in(statedir="state")
    with pytest.raises(SettingsError, match="nowhere"):
        async with way_in(**site.settings | {"nvidia_driver_root": site.path / "nowhere"}):
            pytest.fail("the block must not begin")


async def test_launch_returns_while_queued_and_open_waits_its_turn(site, way_in):
    driver = make_driver(site.path / "driver", gpus=1)
    spec = SLEEP | {"resources": {"gpus": 1}}
    async with way_in(**site.settings | {"nvidia_driver_root": driver.root}) as engine:
        first, second = await engine.launch(spec), await engine.launch(spec)
        assert (await second.status()).state == "queued"
        assert [gpu.containers for gpu in await engine.gpus()] == [[first.id]]
        with pytest.raises(LaunchError):
            await engine.run(spec | {"queue_timeout": 0})

        freeing = asyncio.gather(second.stop(), first.stop())
        async with engine.open(spec) as box:
            assert (await box.status()).gpus == driver.uuids
        await freeing


async def test_leaving_keeps_launched_work_and_ends_the_calls_in_progress(site, way_in):
    async def hold_open(engine):
        async with engine.open(SLEEP):
            opened.set()
            await asyncio.Event().wait()

    opened = asyncio.Event()
    async with way_in(**site.settings) as engine:
        job = await engine.launch(SLEEP)
        calls = asyncio.gather(
            job.wait(), output(job, follow=True), engine.run(SLEEP), return_exceptions=True
        )
        holder = asyncio.create_task(hold_open(engine))
        await opened.wait()
    assert ["not open" in str(outcome) for outcome in await calls] == [True] * 3
    with pytest.raises(Error, match="not open"):
        await job.status()

    async with engine:
        assert [(each.id, each.state) for each in await engine.list(True)] == [(job.id, "running")]
    holder.cancel()
    await asyncio.wait([holder])
