"""The printed unit and the readiness message. Neither needs a running systemd."""

import os
import shutil
import socket
import subprocess

import psutil
import pytest

from tests.agent.hosts.systemd import AWKWARD_NAMES, install_program
from tests.support.driver import make_driver
from tests.support.site import COMMAND, sh

SHARING = " --socket=/run/asynccontainer/agent.sock --socket-group=asynccontainer"


def print_unit(*flags, program=COMMAND, **variables):
    env = {name: text for name, text in os.environ.items() if "ASYNCCONTAINER_" not in name}
    command = [*program, "agent", "--print-unit", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=env | variables)


def directive(unit, name):
    [line] = (line for line in unit.splitlines() if line.startswith(f"{name}="))
    return line.removeprefix(f"{name}=")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("name", ["plain", *AWKWARD_NAMES])
@pytest.mark.needs_root("systemd-analyze writes to /run")
def test_systemd_accepts_the_unit_wherever_the_program_lies(tmp_path, name):
    program = install_program(tmp_path / name)
    unit = tmp_path / "asynccontainer.service"
    unit.write_text(print_unit("--state-dir", tmp_path / name / "state", program=[program]).stdout)
    assert directive(unit.read_text(), "Type") == "notify"
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert unit.name not in verdict.stderr


def test_flags_and_variables_are_kept_and_the_config_file_is_named(tmp_path):
    program, config = install_program(tmp_path), tmp_path / "settings.toml"
    config.write_text('nvidia_gpu_devices = [0]\nlease_dir = "leases"')
    flags = ("--config", config, "--resources", "cpus:2;mem:1G")
    printed = print_unit(*flags, program=[program], ASYNCCONTAINER_STATE_DIR=f"{tmp_path}/state")
    assert directive(printed.stdout, "ExecStart") == (
        f'{program} agent --state-dir={tmp_path}/state "--resources=cpus:2;mem:1G" '
        f"--config={config}{SHARING if os.geteuid() == 0 else ''}"
    )
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--resources", "gpus:4.9"], "unsigned"), (["stop"], "neither"), (["--check"], "neither")],
)
def test_no_unit_is_printed_for_a_command_that_makes_no_sense(flags, cause):
    printed = print_unit(*flags)
    assert printed.returncode != 0
    assert printed.stdout == ""
    assert cause in printed.stderr


@pytest.mark.parametrize("prefix", ["", "@"], ids=["path", "abstract"])
def test_readiness_is_announced_once_the_agent_answers_and_no_child_inherits_it(site, prefix):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver").root)
    address = f"{prefix}{site.path}/n"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0", 1))
        agent = site.popen("agent", env=site.env | {"NOTIFY_SOCKET": address})
        assert systemd.recv(100) == b"READY=1"
    assert (site.state_dir / "agent.sock").exists()
    launched = site.cli("launch", site.spec_file(sh("env", resources={"gpus": 1})))
    assert launched.returncode == 0, launched.stderr
    assert "NOTIFY_SOCKET" not in launched.stdout
    children = psutil.Process(agent.pid).children()
    assert children
    assert not [child for child in children if "NOTIFY_SOCKET" in child.environ()]


def test_an_agent_that_nobody_listens_to_says_so_and_serves(site):
    agent = site.start_agent(env=site.env | {"NOTIFY_SOCKET": f"{site.path}/gone"})
    assert b"cannot report readiness" in agent.stderr.readline()
    assert site.cli("launch", site.spec_file(sh("exit 7"))).returncode == 7
