"""The command line starts for every container: what it loads, and that its short cuts are true."""

import random
import shlex
import subprocess
import sys

import pytest

from asynccontainer.cli.args import parsers, plain
from asynccontainer.cli.args.catalog import COMMANDS
from tests.cli.helpers import assert_refused, spec
from tests.support.agents import agent_pid

SLOW_TO_LOAD = {"argparse", "asyncio", "ctypes", "dataclasses", "msgspec", "rich", "subprocess"}
OUR_PACKAGES = {"agent", "cli", "dialects", "errors", "settings"}


def test_a_launch_loads_nothing_that_is_slow_to_import(site):
    site.start_agent()
    program = (
        "import os, sys; before = set(sys.modules); import asynccontainer.cli as c; "
        "code = c.main(); print(code, *sys.modules.keys() - before)"
    )
    command = [sys.executable, "-c", program, "launch", "--rm", spec(site, "true")]
    code, *modules = subprocess.check_output(command, env=site.env, text=True).split()
    assert code == "0"
    ours = {name for name in modules if name.startswith("asynccontainer.")}
    assert {name.split(".")[1] for name in ours} <= OUR_PACKAGES
    assert not SLOW_TO_LOAD & set(modules)


def test_a_bad_spec_calls_off_the_agent_that_was_starting_meanwhile(site):
    site.state_dir.mkdir(0o700, exist_ok=True)
    (site.state_dir / "start.lock").touch()
    assert_refused(site.cli("launch", "-", input='{"comand": "true"}'), 125, "comand")
    # It may hold either by now. One that was not called off would linger for a minute.
    for name in ("start.lock", "agent.lock"):
        subprocess.run(["flock", "--wait", "50", site.state_dir / name, "true"], check=True)
    assert "no agent is running" in site.cli("agent", "stop").stderr
    assert site.cli("launch", "--rm", spec(site, "exit 3")).returncode == 3
    assert agent_pid(site)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_line_that_is_read_without_argparse_means_the_same(name):
    command, chance = COMMANDS[name], random.Random(name)
    flags = [*(set(command.flags) - {"-h"}), "--state-dir", "--isolation"]
    values = ["a", "b c", "5", "-1", "-", "--", "", "k=v", "host", "stop", "bash"]
    words = [*sorted(flags), *(f"{each}={chance.choice(values)}" for each in sorted(flags))]
    lines = [
        [chance.choice(chance.choice([words, values])) for _ in range(chance.randrange(5))]
        for _ in range(150)
    ]
    read = [(line, found) for line in lines if (found := plain.read(command, line)) is not None]
    assert read
    for line, found in read:
        # What follows a program's first operand never gets this far.
        if not command.takes_program or line[-2:-1] == ["--"]:
            assert found == parsers.read(name, line), shlex.join(line)
