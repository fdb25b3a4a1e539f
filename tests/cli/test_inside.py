"""`exec`, `attach`, standard input and terminals, through pipes and on a real pty."""

import re
import signal
import subprocess
import sys
from datetime import datetime
from subprocess import PIPE

import pytest

from tests.cli.helpers import ask, assert_refused, detach, spec
from tests.cli.terminal import CTRL_C, on_terminal

SHELL = ["env", "PS1=ready> ", "sh", "-i"]


def test_exec_relays_streams_and_codes(site):
    id = detach(site, "exec sleep 1000")
    script = 'echo "$A $PWD $0 $1"; wc -c >&2; exit 9'
    flags = ("-ie", "A=b", "-w", "/tmp")
    done = site.cli("exec", *flags, id, "sh", "-c", script, "--a_b", "--", input="x" * (8 << 20))
    assert (done.returncode, done.stdout, done.stderr) == (9, "b /tmp --a_b --\n", "8388608\n")
    assert site.cli("exec", id, "sh", "-c", "sleep 600 & echo up").stdout == "up\n"
    assert_refused(site.cli("exec", id, "absent"), 127, "absent")
    assert_refused(site.cli("exec", id, "/tmp"), 126, "/tmp")
    assert_refused(site.cli("exec", "--timeout", "0.1", id, "sleep", "600"), 124, "timeout")
    assert_refused(site.cli("exec", "nothing", "true"), 125, "nothing")
    assert_refused(site.cli("exec", id), 125, "command")


def test_launch_passes_its_input_on_and_logs_have_times(site):
    path = spec(site, "wc -c; printf 'a\\nb'", name="count")
    done = site.cli("launch", "-i", path, input="x" * (8 << 20))
    assert (done.returncode, done.stdout) == (0, "8388608\na\nb")
    lines = [line.split(" ") for line in site.cli("logs", "-t", "count").stdout.splitlines()]
    assert [text for _, text in lines] == ["8388608", "a", "b"]
    after = datetime.fromisoformat(lines[-1][0]).timestamp() + 1
    assert site.cli("logs", "--since", "1h", "count").stdout == done.stdout
    assert site.cli("logs", "--since", after, "count").stdout == ""
    assert_refused(site.cli("logs", "--since", "soon", "count"), 2, "soon")


@pytest.mark.parametrize("command", ["launch", "exec"])
def test_a_shell_has_resizing_ctrl_c_and_job_control(site, command):
    words = [spec(site, SHELL)] if command == "launch" else [detach(site, "sleep 1000"), *SHELL]
    with on_terminal(site, command, "-it", *words) as terminal:
        terminal.expect("ready> ")
        assert terminal.is_raw()
        terminal.press(b"stty size\r")
        terminal.expect("24 120")
        terminal.resize(30, 77)
        terminal.press(b'until [ "$(stty size)" = "30 77" ]; do :; done; echo $((6 * 7))\r')
        terminal.expect("42\r\n")
        terminal.press(b"sh -c 'echo $((7 * 7)); exec cat'\r")
        terminal.expect("49\r\n")
        terminal.press(b"\x1a")
        terminal.expect("Stopped")
        terminal.press(b"fg\ragain\r")
        terminal.expect_count("again", 2)
        terminal.screen = b""
        terminal.press(CTRL_C)
        terminal.expect("ready> ")
        terminal.press(b"kill -9 %1; exit 5\r")
        assert terminal.finish() == 5
        assert not terminal.is_raw()


def test_detaching_and_being_killed_restore_the_terminal_and_leave_the_shell(site):
    with on_terminal(site, "launch", "-it", spec(site, SHELL, name="shell")) as terminal:
        terminal.expect("ready> ")
        terminal.press(b"kept=$((6 * 7)); echo $kept\r")
        terminal.expect("42\r\nready> ")
        terminal.press(b"\x10")
        terminal.press(b"\x11")
        assert terminal.finish() == 0
        assert re.search(b"detached.*attach shell", terminal.screen)
        assert not terminal.is_raw()
    for number in (signal.SIGTERM, signal.SIGHUP):
        with on_terminal(site, "attach", "shell") as terminal:
            terminal.press(b"echo is $kept\r")
            terminal.expect("is 42")
            assert terminal.is_raw()
            terminal.process.send_signal(number)
            assert terminal.finish() == -number
            assert not terminal.is_raw()
    with site.popen("attach", "shell", stdin=PIPE) as piped:
        piped.stdin.write(b"echo piped $kept\n")
        piped.stdin.close()
        assert any(b"piped 42" in line for line in piped.stdout)
        piped.kill()
    assert ask(site, "inspect", "shell")["state"] == "running"
    assert site.cli("attach", "shell", input="exit 6\n").returncode == 6


def test_ctrl_c_reaches_an_exec_without_a_terminal_and_the_second_kills_it(site):
    script = "trap 'echo caught' INT; echo up; while :; do sleep 600 & wait; done"
    with on_terminal(site, "exec", detach(site, "sleep 1000"), "sh", "-c", script) as terminal:
        for text in ("up", "caught"):
            terminal.expect(text)
            terminal.press(CTRL_C)
        assert terminal.finish() == 137


def test_a_detached_input_stays_open_between_attachments(site):
    id = site.cli("launch", "-di", spec(site, "read a; echo $a; read b; echo $a$b")).stdout.strip()
    with site.popen("attach", id, stdin=PIPE) as first:
        first.stdin.write(b"one\n")
        first.stdin.close()
        assert first.stdout.readline() == b"one\n"
        first.kill()
    assert site.cli("attach", id, input="two\n").stdout == "onetwo\n"


# A signal that another thread takes interrupts no call, like one that comes just before the call.
UNINTERRUPTED = """
import os, signal, threading
from asynccontainer.client.waiting import readable, wake_on_signals
def signal_once_it_waits():
    any("poll" in open("/proc/self/wchan").read() for _ in range(10_000))
    signal.raise_signal(signal.SIGTERM)
wake_on_signals()
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
threading.Thread(target=signal_once_it_waits).start()
readable(os.pipe()[0])
"""


def test_a_signal_that_interrupts_no_call_is_still_handled():
    assert subprocess.run([sys.executable, "-c", UNINTERRUPTED], timeout=60).returncode == 7
