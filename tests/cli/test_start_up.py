"""The command line starts for every container, so a launch loads and starts little."""

import subprocess
import sys

from tests.cli.helpers import assert_refused, spec
from tests.support.agents import agent_pid

SLOW_TO_LOAD = {"asyncio", "ctypes", "dataclasses", "msgspec", "rich", "subprocess"}
OUR_PACKAGES = {"cli", "client", "errors", "protocol", "settings", "spec"}


def test_a_launch_loads_nothing_that_is_slow_to_import(site):
    site.start_agent()
    program = (
        "import os, sys; before = set(sys.modules); import asynccontainer.cli as c; "
        "os._exit = lambda code: print(code, *sys.modules.keys() - before); c.main()"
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


def test_a_start_loads_little_and_still_finds_an_array(site):
    site.start_agent()
    array = site.spec_file({"command": ["true"], "name": "pair", "array": 2})
    assert site.cli("launch", "--no-start", array).returncode == 0
    program = (
        "import os, sys; before = set(sys.modules); import asynccontainer.cli as c; "
        "os._exit = lambda code: print(code, *sys.modules.keys() - before); c.main()"
    )
    command = [sys.executable, "-c", program, "start", "pair"]
    code, *modules = subprocess.check_output(command, env=site.env, text=True).split()
    assert code == "0"
    unwanted = {"asynccontainer.cli.targets", "asynccontainer.cli.commands.launch"}
    assert not (SLOW_TO_LOAD | unwanted) & set(modules)
    assert site.cli("ps", "-q", "-f", "state=created").stdout == ""
    assert site.cli("wait", "pair").returncode == 0
