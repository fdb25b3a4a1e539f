"""A command that is pid 1, and /proc/1/fd as a way to the log."""

import signal

import pytest

from asynccontainer import Containerizer
from asynccontainer.spec.process import needs_init
from tests.support.gate import Watched
from tests.support.images import busybox_image, file, layer
from tests.support.site import first_output, init_of, launch, output, run, sh


@pytest.fixture
async def api(site):
    async with Containerizer(**site.settings) as api:
        yield api


async def printed(box, stream="stdout"):
    return b"".join([each.data async for each in box.logs() if each.stream == stream]).split()


async def test_a_command_that_is_pid_1_takes_execs_signals_and_its_stop_signal(api):
    script = """
        trap 'echo usr1' USR1; trap 'exit 7' INT
        echo $$ $(cut -d' ' -f6 /proc/1/stat) $(ls /proc/1/fd)
        while :; do sleep 600 & wait; done
    """
    async with api.open(sh(script, init=False, stop_signal="INT")) as box:
        lines = box.logs(follow=True)
        assert (await anext(lines)).data.split()[:5] == b"1 1 0 1 2".split()
        assert (await box.exec("cat /proc/1/comm; exit 3")).stdout == b"sh\n"
        await box.kill("USR1")
        assert (await anext(lines)).data == b"usr1\n"
        await lines.aclose()
        status = await box.stop(60)
    assert (status.reason, status.exit_code) == ("stopped", 7)


async def test_pid_1_starts_clean_and_ends_with_its_true_code(engine):
    status = ["grep", "-E", "^(Pid|SigBlk|SigIgn)", "/proc/self/status"]
    result = await run(engine, {"command": status, "init": False})
    assert [int(each, 16) for each in result.stdout.split()[1::2]] == [1, 0, 0]
    result = await run(engine, sh("tty; : </dev/tty && exit 5", init=False, tty=True))
    assert (result.stdout.strip(), result.exit_code) == (b"/dev/pts/0", 5)
    for program, cause in (("absent", "not_found"), ("/etc/passwd", "not_executable")):
        result = await run(engine, {"command": [program], "init": False})
        assert (result.status.reason, result.status.exec_error) == ("launch_failed", cause)


async def test_pid_1_without_a_handler_is_killed_after_the_grace(engine):
    spec = {"command": ["sleep", "600"], "init": False, "timeout": 0.05, "stop_grace": 0.05}
    status = (await run(engine, spec)).status
    assert (status.reason, status.signal) == ("timeout", signal.SIGKILL)


@pytest.mark.needs_subordinate_ids
async def test_pid_1_that_has_changed_its_user_does_not_outlive_its_supervisor(site):
    script = "exec setpriv --reuid 5 sh -c 'echo ready; exec sleep 600'"
    async with site.engine() as engine:
        status = await launch(engine, sh(script, init=False))
        await first_output(engine, status.id)
    command = Watched(status.pid)
    init_of(status).parent().kill()
    command.wait()


async def test_an_entrypoint_that_is_an_init_is_pid_1_unless_the_spec_says_otherwise(
    engine, tmp_path
):
    script = layer(file("init", "#!/bin/sh\necho $$\n", mode=0o755))
    image = busybox_image(tmp_path / "layout", script, Entrypoint=["/init"]).reference
    assert (await run(engine, {"image": image})).stdout == b"1\n"
    assert (await run(engine, {"image": image, "init": True})).stdout == b"2\n"


def test_inits_are_known_by_name():
    inits = ["/usr/bin/tini", "dumb-init", "/lib/systemd/systemd", "/sbin/init"]
    others = ["/app/init", "./init", "python", "/docker-entrypoint.sh"]
    assert [each for each in inits + others if needs_init(None, each)] == others


@pytest.mark.parametrize(
    "fields", [{}, {"user": "nobody"}, {"init": False, "user": "nobody"}, {"read_only": True}]
)
async def test_the_command_a_daemon_and_an_exec_write_to_the_log_through_proc(api, fields):
    script = """
        echo a; echo b >/proc/1/fd/1; echo c >>/dev/stdout; echo error >/proc/1/fd/2
        (exec setsid sh -c 'echo daemon >/proc/1/fd/1' >/dev/null 2>&1)
        exec sleep 600
    """
    async with api.open(sh(script, **fields)) as box:
        async for chunk in (lines := box.logs(follow=True)):
            if b"daemon" in chunk.data:
                break
        await lines.aclose()
        result = await box.exec("echo exec >/proc/1/fd/1 && echo own >/dev/stdout")
        assert (result.stdout, result.stderr) == (b"own\n", b"")
        await box.stop(0)
        assert await printed(box) == b"a b c daemon exec".split()
        assert await printed(box, "stderr") == [b"error"]


async def test_the_log_stays_open_when_the_command_closes_its_output_or_has_a_terminal(engine):
    status = await launch(engine, sh("exec >&- 2>&-; sleep 0.05; echo late >/proc/1/fd/1"))
    assert await output(engine, status.id) == b"late\n"
    assert (await run(engine, sh("echo hi >/proc/1/fd/1", tty=True))).stdout == b"hi\r\n"
