"""Where containers go under systemd: in a delegated scope, unless that would leave a limit."""

import json
import os
import pwd
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from asynccontainer.linux.descriptors import pidfd_open, pidfd_send_signal
from tests.support.site import COMMAND, ONLY_V2, sh
from tests.vm.inside import WITH_RANGES, in_login, loginctl, only_in_guest, systemctl

pytestmark = [only_in_guest, pytest.mark.timeout(600)]
only_on_v2 = pytest.mark.skipif(not ONLY_V2, reason="needs cgroup v2 alone")

CAPS = {"cpus": 0.5, "memory": "64M", "pids": 9}
# Takes steps, prints what each gave, and leaves its containers running.
PROGRAM = """
import asyncio, json, os, pathlib, psutil, sys
from asynccontainer import Containerizer, LaunchError

async def main():
    print(json.dumps(pathlib.Path("/proc/self/cgroup").read_text().splitlines()[-1]))
    async with Containerizer(state_dir=sys.argv[1], isolation="") as engine:
        for step in json.loads(sys.argv[2]):
            if step == "kill the launcher":
                for child in psutil.Process().children():
                    child.kill()
                    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
                continue
            try:
                job = await engine.launch({"command": ["sleep", "600"], "resources": step})
                print(json.dumps((await job.status()).pid))
            except LaunchError as error:
                print(json.dumps(str(error)))
        print(json.dumps(pathlib.Path("/proc/self/cgroup").read_text().splitlines()[-1]))

asyncio.run(main())
"""


class Containers:
    """The pid 1 of each container that the test's programs leave running."""

    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.pidfds = {}

    def program(self, *steps):
        return [sys.executable, "-c", PROGRAM, str(self.state_dir), json.dumps(steps)]

    def read(self, done):
        assert done.returncode == 0, done.stderr
        before, *results, after = map(json.loads, done.stdout.splitlines())
        for pid in results:
            if isinstance(pid, int):
                self.own(pid)
        assert after.removesuffix("/asynccontainer-engine").rstrip("/") == before.rstrip("/")
        return results

    def own(self, pid):
        self.pidfds[pid] = pidfd_open(pid)
        return pid

    def from_unit(self, *steps, options=(), shell=()):
        start = ["systemd-run", "--quiet", "--collect", *options]
        start += [] if "--scope" in options else ["--pipe", "--wait"]
        return self.read(run(*start, *shell, *self.program(*steps)))

    def end(self):
        for pidfd in self.pidfds.values():
            if not select.select([pidfd], [], [], 0)[0]:
                pidfd_send_signal(pidfd, signal.SIGKILL)
                select.select([pidfd], [], [])
            os.close(pidfd)
        self.pidfds.clear()


@pytest.fixture
def containers(tmp_path):
    containers = Containers(tmp_path / "state")
    yield containers
    containers.end()


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def cgroup(pid, controller=""):
    lines = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    (path,) = (path for _, names, path in lines if ONLY_V2 or controller in names.split(","))
    return Path("/sys/fs/cgroup", "" if ONLY_V2 else controller, path[1:])


def supervisor(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def scope_of(pid):
    scope = cgroup(pid, "memory").parent
    assert scope.match("asynccontainer-*.scope"), scope
    assert scope.name in cgroup(supervisor(pid), "" if ONLY_V2 else "name=systemd").parts
    return scope


def caps_of(pid):
    memory = "memory.max" if ONLY_V2 else "memory.limit_in_bytes"
    files = [cgroup(pid, "memory") / memory, cgroup(pid, "pids") / "pids.max"]
    return [int(file.read_text()) for file in files]


BESIDE_A_SHELL = ("sh", "-c", '"$@"; exit', "sh")


def test_one_scope_takes_the_containers_of_successive_services_and_launchers(containers):
    first, second = containers.from_unit("kill the launcher", CAPS, "kill the launcher", CAPS)
    (third,) = containers.from_unit(CAPS, shell=BESIDE_A_SHELL)
    systemctl("daemon-reload")
    (scope,) = {scope_of(pid) for pid in (first, second, third)}
    assert scope.parent.name == "system.slice"
    assert [caps_of(pid) for pid in (first, second, third)] == [[64 << 20, 9]] * 3
    assert systemctl("show", "--value", "-p", "TasksMax", scope.name) == "infinity"
    assert systemctl("show", "--value", "-p", "OOMPolicy", scope.name) in ("continue", "")


def test_the_limits_of_a_slice_still_apply(containers):
    (pid,) = containers.from_unit(CAPS, options=["--slice=jobs.slice"])
    assert scope_of(pid).parent.name == "jobs.slice"


@pytest.mark.parametrize("limit", ["MemoryMax=1G", "TasksMax=200", "DeviceAllow=char-* rwm"])
def test_a_unit_with_a_limit_is_not_left(containers, limit):
    options = ["--scope", "-p", limit, "-p", "Delegate=no"]
    (pid,) = containers.from_unit({}, options=options)
    assert cgroup(supervisor(pid), "" if ONLY_V2 else "name=systemd").match("run-*.scope")
    assert cgroup(pid, "devices").parent.match("run-*.scope") or not ONLY_V2


@only_on_v2
def test_caps_beneath_a_limited_unit_need_its_delegation(containers):
    options = ["--scope", "-p", "MemoryMax=1G"]
    (refused,) = containers.from_unit(CAPS, options=options)
    assert "Delegate=yes" in refused
    (pid,) = containers.from_unit(CAPS, options=[*options, "-p", "Delegate=yes"])
    assert (cgroup(pid).parent / "memory.max").read_text() == f"{1 << 30}\n"
    assert caps_of(pid) == [64 << 20, 9]


@only_on_v2
def test_a_privileged_container_is_told_how_to_make_room(containers):
    script = """
        umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /run
        remedy=$("$@" | tee /dev/stderr | cut -s -d'`' -f2)
        sh -c "$remedy" || :
        ASYNCCONTAINER_CGROUP_PARENT=/asynccontainer "$@"
    """
    shell = ["unshare", "--cgroup", "--mount", "sh", "-ec", script, "sh"]
    (pid,) = containers.from_unit(CAPS, options=["--scope", "-p", "Delegate=yes"], shell=shell)
    assert cgroup(pid).parent.match("run-*.scope/asynccontainer")
    assert caps_of(pid) == [64 << 20, 9]


def test_a_background_agent_leaves_the_login_that_started_it(containers, tmp_path):
    (spec := tmp_path / "spec.json").write_text(json.dumps(sh("sleep 600", resources=CAPS)))
    env = {"ASYNCCONTAINER_STATE_DIR": containers.state_dir, "ASYNCCONTAINER_ISOLATION": ""}
    started = in_login("root", *COMMAND, "launch", "--detach", spec, env=env)
    assert started.returncode == 0, started.stderr
    cli = [*COMMAND, "--state-dir", containers.state_dir]
    try:
        pid = containers.own(json.loads(run(*cli, "inspect", started.stdout.strip()).stdout)["pid"])
        agent = supervisor(supervisor(supervisor(pid)))
        assert scope_of(pid).name in cgroup(agent, "" if ONLY_V2 else "name=systemd").parts
        assert scope_of(pid).parent.name == "user-0.slice"
        assert caps_of(pid) == [64 << 20, 9]
    finally:
        run(*cli, "agent", "stop")


@only_on_v2
@pytest.mark.parametrize("lingers", [False, True])
def test_a_users_containers_have_limits_and_outlive_the_login(containers, lingers):
    account = pwd.getpwnam(WITH_RANGES)
    containers.state_dir = Path(account.pw_dir, f"placement-{os.getpid()}-{lingers}")
    loginctl("enable-linger" if lingers else "disable-linger", WITH_RANGES)
    try:
        first, second = (
            containers.read(in_login(WITH_RANGES, *containers.program(CAPS)))[0] for _ in range(2)
        )
        assert scope_of(first) == scope_of(second)
        assert f"user@{account.pw_uid}.service" in scope_of(first).parts
        assert caps_of(first) == caps_of(second) == [64 << 20, 9]
        logins = Path(f"/sys/fs/cgroup/user.slice/user-{account.pw_uid}.slice")
        stand_ins = [
            pidfd_open(int(pid))
            for file in logins.glob("session-*.scope/cgroup.procs")
            for pid in file.read_text().split()
        ]
        assert len(stand_ins) == (0 if lingers else 1)
        containers.end()
        for pidfd in stand_ins:
            select.select([pidfd], [], [])
            os.close(pidfd)
    finally:
        loginctl("disable-linger", WITH_RANGES)
