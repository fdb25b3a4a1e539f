"""Signals to an attached client, and a client whose agent is stopped by one."""

import json
import signal
import subprocess
from subprocess import PIPE

import pytest

from tests.cli.helpers import ask, detach, spec
from tests.cli.terminal import CTRL_C, on_terminal
from tests.support.driver import make_driver

NAMES = ["USR1", "USR2", "ALRM", "QUIT", "INT", "TERM"]
REPORTER = (
    "".join(f"trap 'echo {name}' {name}; " for name in NAMES[:-1])
    + "trap 'echo TERM; exit 7' TERM; echo up; while :; do sleep 1000 & wait; done"
)
# The outer shell passes no signal on, and the inner one stands for a training script.
UNDER_A_SHELL = """sh -c "trap 'echo saved; exit 3' INT; echo up; while :; do sleep 1; done"; :"""


@pytest.fixture
def one_gpu(site):
    site.settings["nvidia_driver_root"] = make_driver(site.path / "driver", 1).root


@pytest.mark.parametrize("command", ["launch", "exec", "attach"])
def test_each_signal_arrives_as_itself(site, command):
    if command == "launch":
        words = [spec(site, REPORTER)]
    elif command == "exec":
        words = [detach(site, "sleep 1000"), "sh", "-c", REPORTER]
    else:
        words = ["--sig-proxy", detach(site, f"read _; {REPORTER}", stdin=True)]
    with site.popen(command, *words, stdin=PIPE) as client:
        client.stdin.write(b"\n")
        client.stdin.flush()
        assert client.stdout.readline() == b"up\n"
        for name in NAMES:
            client.send_signal(signal.Signals[f"SIG{name}"])
            assert client.stdout.readline() == f"{name}\n".encode()
        assert client.wait() == 7


@pytest.mark.parametrize("command", ["launch", "exec"])
def test_ctrl_c_reaches_a_program_under_a_shell(site, command):
    words = [spec(site, UNDER_A_SHELL)]
    if command == "exec":
        words = [detach(site, "sleep 1000"), "sh", "-c", UNDER_A_SHELL]
    with on_terminal(site, command, *words) as terminal:
        terminal.expect("up")
        terminal.press(CTRL_C)
        terminal.expect("saved")
        assert terminal.finish() == 130


def test_the_two_signals_of_timeout_count_as_one(site):
    launch = site.command("launch", spec(site, REPORTER, name="job"))
    command = ["timeout", "-s", "INT", "1000", *launch]
    with site.own(subprocess.Popen(command, env=site.env, stdout=PIPE, stderr=PIPE)) as timeout:
        assert timeout.stdout.readline() == b"up\n"
        timeout.send_signal(signal.SIGALRM)  # Its time is up.
        assert timeout.stdout.readline() == b"INT\n"
        site.cli("stop", "job")
        assert timeout.stdout.read() == b"TERM\n"


def test_a_signal_that_ends_a_command_allows_no_restart(site):
    path = spec(site, "echo up; exec sleep 1000", name="job", restart="always")
    with site.popen("launch", path) as client:
        assert client.stdout.readline() == b"up\n"
        client.terminate()
        assert client.wait() == 128 + signal.SIGTERM
    assert ask(site, "inspect", "job")["restarts"] == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda each: each.name)
def test_a_signal_cancels_a_queued_job(site, one_gpu, number):
    holder = detach(site, "sleep 1000", resources={"gpus": 1})
    with site.popen("launch", spec(site, "true", resources={"gpus": 1})) as client:
        assert b"queued" in client.stderr.readline()
        client.send_signal(number)
        assert client.wait() == 128 + number
    assert ask(site, "ps", "-q") == [holder]


@pytest.mark.needs_cgroup("cpu", "memory")
def test_ctrl_c_on_many_instances_starts_none_that_was_queued(site, one_gpu):
    app = {"id": "/sweep", "cmd": "exec sleep 1000", "instances": 12, "gpus": 1, "cpus": 0.1}
    with on_terminal(site, "launch", site.spec_file(app)) as terminal:
        terminal.expect("sweep-12 is queued")
        terminal.press(CTRL_C)
        assert terminal.finish() == 130
    events = map(json.loads, site.cli("events", "--no-follow", "--json").stdout.splitlines())
    assert [event["state"] for event in events].count("preparing") == 1


@pytest.mark.parametrize("command", ["launch", "exec"])
def test_the_end_of_a_pipe_reaches_an_interactive_shell(site, command):
    shell = ["bash", "--norc"]
    words = [spec(site, shell)] if command == "launch" else [detach(site, "sleep 1000"), *shell]
    done = site.cli(command, "-it", *words, input="sleep 0.1; echo $((6 * 7))\n")
    assert (done.returncode, "42" in done.stdout) == (0, True)


def test_a_command_says_that_it_waits_for_a_stopped_agent(site):
    agent = site.start_agent()
    with site.popen("launch", spec(site, "echo up; sleep 1000", name="job")) as attached:
        assert attached.stdout.readline() == b"up\n"
        agent.send_signal(signal.SIGSTOP)
        try:
            new = site.popen("kill", "job")
            for client in (attached, new):
                assert f"kill -CONT {agent.pid}" in client.stderr.readline().decode()
        finally:
            agent.send_signal(signal.SIGCONT)
        assert (new.wait(), attached.wait(), attached.stderr.read()) == (0, 137, b"")
