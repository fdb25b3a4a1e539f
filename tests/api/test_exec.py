"""Commands inside a live container, with the engine in this process and in an agent."""

import asyncio
import os
import socket

import pytest

from asynccontainer import Error, LaunchError, connect
from tests.support.images import busybox_image, file, layer

IDLE = {"command": ["sleep", "1000"]}
# One leaves its session and its parent, so that only a real tracker of descendants finds it.
FAMILY = "(setsid sleep 701 &); sleep 702 & echo up; wait"
SLEEPERS = "cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '[0-9]*'"


async def sleepers(box):
    return sorted(map(int, (await box.exec(SLEEPERS)).stdout.split()))


async def test_a_command_gets_its_options_and_separate_streams(engine):
    async with engine.open(IDLE | {"env": {"A": "1", "B": "2"}}) as box:
        script = 'echo "$A $B $PWD $(id -u)"; cat >&2; exit 9'
        result = await box.exec(script, env={"B": "é"}, workdir="/tmp", stdin="in")
        assert (result.exit_code, result.stderr) == (9, b"in")
        assert result.stdout.decode() == "1 é /tmp 0\n"
        assert (result.status.reason, result.status.id) == ("exited", box.id)
        assert (await box.exec(["cat"])).stdout == b""
        killed = await box.exec("kill -9 $$")
        assert (killed.exit_code, killed.status.signal) == (137, 9)
        results = await asyncio.gather(*(box.exec(["echo", str(n)]) for n in range(20)))
        assert [int(each.stdout) for each in results] == list(range(20))
        for bad in (
            {"timeout": -1},
            {"stdin": 3},
            {"stdin": "\ud800"},
            {"env": {"=": ""}},
            {"max_output": -1},
        ):
            with pytest.raises(Error, match=next(iter(bad))):
                await box.exec("true", **bad)
        with pytest.raises(LaunchError, match="nobody-here"):
            await box.exec("true", user="nobody-here")
        await box.stop(0)
        with pytest.raises(Error, match=r"not running|ended"):
            await box.exec("true")


@pytest.mark.needs_subordinate_ids
async def test_groups_and_path_come_from_the_image_and_failures_have_their_codes(engine, site):
    extras = layer(
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1200:1200::/srv/app:/bin/sh\n"),
        file("etc/group", "app:x:1200:\nextra:x:1300:app\n"),
        file("opt/tools/only-here", "#!/bin/sh\n", mode=0o755),
    )
    image = busybox_image(site.path / "layout", extras, Env=["PATH=/opt/tools:/bin"]).reference
    who, expected = "id -G; echo $HOME", b"1200 1300\n/srv/app\n"
    assert (await engine.run({"image": image, "user": "app", "command": who})).stdout == expected
    async with engine.open(IDLE | {"image": image, "user": "app"}) as box:
        assert (await box.exec(who)).stdout == expected
        assert (await box.exec("id -u; echo $HOME", user="root")).stdout == b"0\n/root\n"
        results = [await box.exec(each) for each in (["absent"], ["/etc"], "exit 9", ["only-here"])]
        assert [each.exit_code for each in results] == [127, 126, 9, 0]
        assert b"absent" in results[0].stderr


async def test_a_child_that_holds_the_pipe_holds_nobody_up_and_lives_on(engine):
    async with engine.open(IDLE) as box:
        for _ in range(2):
            result = await box.exec("sleep 600 & echo up")
            assert (result.exit_code, result.stdout) == (0, b"up\n")
        assert (await box.exec("yes >&2 & echo up")).stdout == b"up\n"
        assert await sleepers(box) == [600, 600, 1000]


async def test_standard_input_arrives_whole_and_ends(engine):
    data = bytes(8 << 20)
    assert (await engine.run({"command": ["wc", "-c"]}, stdin=data)).stdout == b"8388608\n"
    assert (await engine.run({"command": ["true"]}, stdin=data)).exit_code == 0
    job = await engine.launch({"command": ["wc", "-c"], "stdin": True})
    await job.write_stdin(data[:5])
    await job.write_stdin(data[5:], close=True)
    assert [chunk.data async for chunk in job.logs(follow=True)] == [b"8388608\n"]
    async with engine.open(IDLE) as box:
        assert (await box.exec(["wc", "-c"], stdin=data)).stdout == b"8388608\n"
        assert (await box.exec(["cat"], stdin=data)).stdout == data
        assert (await box.exec("exec 3<&0; sleep 600 <&3 &", stdin=data)).exit_code == 0
        with pytest.raises(Error, match=r"stdin|input"):
            await box.write_stdin(b"x")


async def test_no_descriptor_leaks_inwards_or_stays_behind(site, way_in):
    with socket.socket() as inherited:
        os.set_inheritable(inherited.fileno(), True)
        if way_in is connect:
            site.start_agent(pass_fds=[inherited.fileno()])
        async with way_in(**site.settings) as engine, engine.open(IDLE) as box:
            listing = "ls /proc/$$/fd; true"
            assert (await engine.run({"command": listing})).stdout == b"0\n1\n2\n"
            await asyncio.sleep(0.1)  # The timer for the next spare is on this loop, and earlier.
            before = len(os.listdir("/proc/self/fd"))
            assert (await box.exec(listing, stdin=b"")).stdout == b"0\n1\n2\n"
            await box.exec(["absent"])
            await box.exec("sleep 600", timeout=0.01)
            assert len(os.listdir("/proc/self/fd")) <= before


async def test_a_timeout_or_cancellation_kills_the_descendants_and_nothing_else(engine, gate):
    async with engine.open(gate.spec("exec sleep 1000", "begun")) as box:
        await box.exec("sleep 600 &")
        result = await box.exec(FAMILY, timeout=0.5)
        assert (result.status.reason, result.exit_code) == ("timeout", 124)
        assert await sleepers(box) == [600, 1000]

        async with box.spawn(FAMILY) as process:
            assert (await anext(process)).data == b"up\n"
        assert await sleepers(box) == [600, 1000]

        task = asyncio.create_task(box.exec(FAMILY.replace("echo up", "read _ < /gate/begun")))
        await asyncio.to_thread(gate.open, "begun")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await sleepers(box) == [600, 1000]

        for turns in range(12):
            task = asyncio.create_task(box.exec(FAMILY))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        assert await sleepers(box) == [600, 1000]


async def test_a_spawned_command_converses_and_output_is_capped(engine):
    async with engine.open(IDLE) as box:
        script = "trap 'echo bye; exit 3' TERM; read a; echo $a >&2; sleep 600 & wait"
        async with box.spawn(script, stdin=True) as process:
            await process.write_stdin("hello\n")
            chunk = await anext(process)
            assert (chunk.stream, chunk.data) == ("stderr", b"hello\n")
            await process.kill("TERM")
            result = await process.wait()
        assert (result.exit_code, result.stdout, result.truncated) == (3, b"bye\n", False)
        flood = "head -c 3000000 /dev/zero; echo end >&2"
        for result in (
            await box.exec(flood, max_output=10),
            await engine.run({"command": flood}, max_output=10),
        ):
            assert (result.stdout, result.stderr, result.truncated) == (bytes(10), b"end\n", True)
        async with box.spawn(["sleep", "600"]) as process:
            await box.stop(0)
            assert (await process.wait()).exit_code in (137, None)


async def test_a_command_outlasts_the_agent_and_the_next_agent_starts_more(site):
    agent = site.start_agent()
    async with connect(**site.settings) as engine:
        box = await engine.launch(IDLE)
        async with box.spawn(["cat"], stdin=True) as process:
            agent.kill()
            agent.wait()
            await process.write_stdin("still here", close=True)
            assert (await process.wait()).stdout == b"still here"
        assert (await box.exec("echo adopted")).stdout == b"adopted\n"


@pytest.mark.parametrize("text", ["", "one\n", "one\ntwo"])
async def test_the_input_of_a_run_ends_on_a_terminal_too(engine, text):
    result = await engine.run({"command": ["wc", "-c"], "tty": True}, stdin=text)
    assert result.stdout.endswith(b"%d\r\n" % len(text))
