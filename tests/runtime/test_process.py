import os
import signal

import psutil
import pytest

from asynccontainer import LaunchError
from asynccontainer.spec import parse_spec
from tests.support.needs import IS_ROOT
from tests.support.site import first_output, launch, output, run, sh


async def test_exit_code_and_both_streams_come_back(engine):
    result = await run(engine, sh("echo out; echo err > /dev/stderr; exit 7"))
    assert (result.exit_code, result.stdout, result.stderr) == (7, b"out\n", b"err\n")
    assert result.status.reason == "exited"
    assert result.status.created <= result.status.started <= result.status.finished


async def test_arguments_and_variables_stay_text(engine):
    text = "a b'\"$(x) `y` ;\n*é🙂"
    spec = {"entrypoint": ["/bin/sh", "-c", 'printf %s "$0$V"'], "command": [text]}
    result = await run(engine, spec | {"env": {"V": text}})
    assert result.stdout.decode() == text * 2


async def test_no_variable_comes_from_the_host(engine):
    result = await run(engine, {"command": ["env"], "env": {"A": 1}, "hostname": "box"})
    found = dict(line.split("=", 1) for line in result.stdout.decode().splitlines())
    assert found.pop("PATH").endswith("/usr/bin:/sbin:/bin")
    assert found == {"A": "1", "HOME": "/root", "HOSTNAME": "box"}


async def test_every_namespace_is_its_own(engine):
    kinds = ["mnt", "pid", "ipc", "uts", "net", "cgroup"]
    paths = [f"/proc/self/ns/{kind}" for kind in kinds]
    inside = (await run(engine, {"command": ["readlink", *paths]})).stdout.decode().split()
    assert len(inside) == len(kinds)
    assert not set(inside) & {os.readlink(path) for path in paths}


async def test_orphans_are_reaped_and_a_stop_ends_it_at_once(engine):
    script = """
        for i in $(seq 20); do (true & echo $! >> /tmp/orphans); done
        for pid in $(cat /tmp/orphans); do while [ -e /proc/$pid ]; do :; done; done
        echo reaped; exec sleep 600
    """
    status = await launch(engine, sh(script))
    await first_output(engine, status.id)
    assert len(psutil.Process(status.pid).children(recursive=True)) == 1
    status = await engine.stop(status.id, grace=600)
    assert (status.reason, status.exit_code, status.signal) == ("stopped", 143, signal.SIGTERM)


async def test_the_command_has_only_the_standard_descriptors(site):
    inherited = os.open("/dev/null", os.O_RDONLY)
    site.start_agent(pass_fds=[inherited])
    os.close(inherited)
    listed = site.cli("launch", site.spec_file(sh("ls /proc/$$/fd; true")))
    assert listed.stdout.split() == ["0", "1", "2"]


async def test_no_signal_starts_blocked_or_ignored(engine):
    result = await run(engine, {"command": ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]})
    assert result.stdout.split()[1::2] == [b"0" * 16] * 2


async def test_signals_reach_the_command(engine):
    status = await launch(engine, sh("trap 'exit 9' USR1; echo up; sleep 600 & wait"))
    await first_output(engine, status.id)
    await engine.kill(status.id, signal.SIGUSR1)
    status = await engine.wait(status.id)
    assert (status.reason, status.exit_code) == ("exited", 9)


async def test_a_stop_kills_after_the_grace(engine):
    status = await launch(engine, sh("trap '' TERM; echo up; sleep 600"))
    await first_output(engine, status.id)
    status = await engine.stop(status.id, grace=0.05)
    assert (status.reason, status.exit_code) == ("stopped", 137)


async def test_a_timeout_stops_it(engine):
    status = (await run(engine, {"command": ["sleep", "600"], "timeout": 0.05})).status
    assert (status.reason, status.exit_code) == ("timeout", 143)
    assert "timeout of 0.05 s" in status.message


async def test_background_processes_end_with_the_command(engine):
    status = await launch(engine, sh("setsid sleep 600 & echo up"))
    assert await output(engine, status.id) == b"up\n"


@pytest.mark.parametrize(
    ("program", "error"),
    [("no-such", "not_found"), ("/no/such", "not_found"), ("/etc", "not_executable")],
)
async def test_a_command_that_cannot_start_is_named(engine, program, error):
    status = (await run(engine, {"command": [program]})).status
    assert (status.reason, status.exec_error, status.exit_code) == ("launch_failed", error, None)
    assert repr(program) in status.message
    assert status.started is None


@pytest.mark.parametrize(
    ("user", "ids"), [("nobody", "65534 65534"), ("4321", "4321 0"), ("4321:tty", "4321 5")]
)
async def test_the_user_is_found_as_docker_does(engine, user, ids):
    groups = "-G" if IS_ROOT else "-g"  # An ordinary user's own groups stay.
    result = await run(engine, sh(f"echo $(id -u) $(id {groups}) > /dev/stdout", user=user))
    assert result.stdout.decode().strip() == ids


async def test_an_unknown_user_fails_the_launch(engine):
    status = (await run(engine, sh("true", user="no-such-user"))).status
    assert status.reason == "launch_failed"
    assert "no user 'no-such-user'" in status.message


async def test_a_volume_that_has_gone_by_the_submission_is_named(engine, tmp_path):
    (tmp_path / "gone").mkdir()
    spec = parse_spec(sh("true", volumes=[f"{tmp_path}/gone:/v"]))
    (tmp_path / "gone").rmdir()
    with pytest.raises(LaunchError, match=f"{tmp_path}/gone"):
        await engine.submit(spec, id="a" * 12)


@pytest.mark.needs_subordinate_ids
async def test_signals_reach_a_command_that_changed_its_user_and_may_not_kill(engine):
    script = "trap 'exit 7' HUP; echo up; sleep 600 & wait"
    command = ["setpriv", "--reuid", "5", "sh", "-c", script]
    dropped = {"capabilities": {"drop": ["KILL"]}}
    status = await launch(engine, {"command": command} | dropped)
    await first_output(engine, status.id)
    await engine.kill(status.id, signal.SIGHUP)
    assert (await engine.wait(status.id)).exit_code == 7


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"env": {"BIG": "x" * 200_000}}, "under 128 KiB"),
        ({"workdir": "/usr/no-such-directory"}, "outside the read-only directory"),
        ({"workdir": "/etc/hosts"}, "a file where a directory is needed"),
    ],
)
async def test_a_command_that_cannot_start_names_the_remedy(engine, fields, remedy):
    status = (await run(engine, sh("true", **fields))).status
    assert status.reason == "launch_failed"
    assert remedy in status.message.splitlines()[1]
