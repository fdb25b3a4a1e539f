"""A GPU container keeps its process, its limits and its GPU whatever befalls the agent."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.agent.hosts.systemd import (
    AWKWARD_NAMES,
    PROGRAM,
    GpuHost,
    Service,
    install_program,
    scope_of,
    unit_of,
    wait_until,
)
from tests.support.agents import agent_pid
from tests.support.gate import Watched
from tests.vm.inside import in_login, login_command, loginctl, only_in_guest, systemctl

pytestmark = [only_in_guest, pytest.mark.timeout(900)]


@pytest.fixture
def host(site):
    host = GpuHost(site.path)
    host.install_driver()
    site.settings = dict(host.settings)
    return host


@pytest.fixture
def service(site):
    service = Service(site.cgroup)
    yield service
    service.remove()


def stop_then_start(service, site):
    service.control("stop")
    assert (service.show("Result"), agent_pid(site)) == ("success", None)
    service.control("start")


def stop_use_then_start(service, site):
    """The command starts a background agent, which must give way."""
    service.control("stop")
    assert "watcher" in site.cli("ps").stdout
    service.control("start")


def reload_then_restart(service, site):
    systemctl("daemon-reload")
    systemctl("daemon-reexec")
    service.control("restart")


def kill(service, site):
    os.kill(agent_pid(site), signal.SIGKILL)
    wait_until(lambda: service.show("NRestarts") == "1", "systemd starts another agent")
    service.control("start")  # Returns once that one is ready.


# Several to a test, since an emulated agent is slow to start.
@pytest.mark.parametrize(
    "events",
    [[reload_then_restart], [stop_then_start, stop_use_then_start, kill]],
    ids=["restart", "stop_and_kill"],
)
def test_a_container_outlasts_what_is_done_to_the_service(site, host, service, events):
    service.install(host.settings)
    watcher = host.start_work()
    scope = scope_of(watcher)
    for event in events:
        print("event:", event.__name__)
        agent = psutil.Process(agent_pid(site))
        family = (agent, *agent.children())
        ending = [Watched(each.pid) for each in family if unit_of(each.pid) == service.name]
        event(service, site)
        for process in ending:
            process.wait()
        assert service.show("MainPID") == str(agent_pid(site))
        assert scope_of(watcher) == scope
        host.check_unchanged(watcher)
    host.check_work_goes_on(watcher)
    service.control("stop")
    wait_until(lambda: not systemctl("list-units", "--no-legend", scope), "the scope has gone")


def test_a_container_outlasts_the_login_that_started_it(site, host):
    variables = {name: text for name, text in site.env.items() if "ASYNCCONTAINER_" in name}
    script = '"$0" launch -d --name watcher "$1" >&2 && echo "$XDG_SESSION_ID" && exec sleep 600'
    command = ["sh", "-c", script, PROGRAM, site.spec_file(host.watcher_spec())]
    login = subprocess.Popen(login_command("root", command, variables), stdout=subprocess.PIPE)
    session = site.own(login).stdout.readline().decode().strip()
    watcher = host.queue_behind_watcher()
    scope = scope_of(watcher)

    # As with KillUserProcesses=yes. Root's user manager ends with its last login.
    loginctl("terminate-session", session)
    login.wait()
    for unit in (f"session-{session}.scope", "user@0.service"):
        wait_until(lambda u=unit: not systemctl("list-units", "--no-legend", u), f"{unit} has gone")

    assert "watcher" in in_login("root", PROGRAM, "ps", env=variables).stdout
    assert scope_of(watcher) == scope
    host.check_work_goes_on(watcher)


def test_awkward_paths_reach_the_agent_as_they_were_given(site, service):
    folder = site.path / "".join(AWKWARD_NAMES)
    program = install_program(folder)
    del site.settings["cgroup_parent"]
    service.install(site.settings | {"lease_dir": folder / "leases"}, program)
    words = psutil.Process(agent_pid(site)).cmdline()
    assert words[1:3] == [program, "agent"]
    assert f"--lease-dir={folder}/leases" in words
