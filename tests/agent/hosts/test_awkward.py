"""Hosts that lack something, made for real in private namespaces.

Each refuses before a pull, which would fail with another message: the image does not exist.
"""

import asyncio
import ctypes
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asynccontainer.isolators.host import HostIsolator
from tests.support.driver import make_driver
from tests.support.site import UserSite

pytestmark = pytest.mark.needs_root("it changes the host, in private namespaces")

HIDE_CALL = """
import os, sys
from asynccontainer.isolators.privileges.filters import Filter, Rule, compile_by_libseccomp
from asynccontainer.isolators.privileges.programs import ALLOW, NOT_IMPLEMENTED
from asynccontainer.linux.seccomp import load_filter
load_filter(compile_by_libseccomp(Filter(ALLOW, [Rule([sys.argv[1]], NOT_IMPLEMENTED)], [])))
os.execvp(sys.argv[2], sys.argv[2:])
"""
RUN = """
import asyncio, json, sys
from asynccontainer import Containerizer, Error

async def main():
    async with Containerizer() as engine:
        for spec in json.loads(sys.argv[1]):
            try:
                print("exit code", (await engine.run(spec)).exit_code)
            except Error as error:
                print(*str(error).splitlines())
        assert await engine.list(all=True) == []

try:
    asyncio.run(main())
except Error as error:
    print(*str(error).splitlines())
"""
PULLED = {"image": "127.0.0.1:1/absent", "command": ["true"]}


def after(script, *unshare):
    return ["unshare", "--mount", *unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def run(site, host, *specs):
    """A line for each spec, or one if the engine does not start."""
    command = [*host, sys.executable, "-c", RUN, json.dumps(specs)]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def doctor(site, host):
    command = [*host, sys.executable, "-m", "asynccontainer", "doctor", "--json"]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    return {check["name"]: (check["result"], check["message"]) for check in report["checks"]}


def assert_refused(site, host, check, pattern, **fields):
    [said] = run(site, host, PULLED | fields)
    assert re.search(pattern, said), said
    result, message = doctor(site, host)[check]
    assert result == "failed"
    assert re.search(pattern, message), message


@pytest.mark.parametrize("kind", ["overlay", "ramfs"])
def test_a_state_directory_that_cannot_hold_an_overlay(site, kind):
    options = "-o lowerdir=lower,upperdir=upper,workdir=work" if kind == "overlay" else ""
    place = shlex.quote(str(site.path / "awkward"))
    script = f"""mkdir -p {place}; cd {place}; mkdir -p lower upper work top
        mount -n -t {kind} {options} none top; cd /"""
    site.settings["state_dir"] = str(site.path / "awkward/top/state")
    pattern = rf"\(on {kind}\) cannot hold an overlay.*Put --state-dir on"
    assert_refused(site, after(script), "container", pattern)


async def test_a_probe_whose_caller_left_ends_before_the_engine_does(site):
    settings = SimpleNamespace(state_dir=site.path)
    isolator = HostIsolator(SimpleNamespace(folder=site.path / "isolators/host", settings=settings))
    checking = asyncio.create_task(isolator.check(None))
    await asyncio.sleep(0)
    assert checking.cancel()
    await isolator.close()
    assert list((site.path / "isolators").iterdir()) == []


def test_a_kernel_that_is_too_old(site):
    host = ["setarch", "--uname-2.6"]
    assert_refused(site, host, "kernel", r"Linux 2\.6\S* is too old.*5\.14 or later")


@pytest.mark.parametrize("call", ["mount_setattr", "clone3", "openat2", "pidfd_open"])
def test_a_filter_that_hides_a_system_call(site, call):
    host = [sys.executable, "-c", HIDE_CALL, call]
    assert_refused(site, host, "kernel", f"hides these system calls: {call}.*--privileged")


def test_without_libseccomp_only_unconfined_containers_run(site):
    ctypes.CDLL("libseccomp.so.2")
    library = re.search(r"/\S+/libseccomp\.so\S*", Path("/proc/self/maps").read_text())[0]
    host = after(f"mount -n --bind /dev/null {library}")
    assert_refused(site, host, "seccomp", "libseccomp.so.2 is missing.*Install libseccomp2")
    assert run(site, host, {"command": ["true"], "seccomp": "unconfined"}) == ["exit code 0"]


def test_without_a_controller_only_its_limit_is_refused(site):
    if not Path("/sys/fs/cgroup/pids/tasks").exists():
        pytest.skip("only on cgroup v1 can one controller be unmounted")
    host = after("umount -n /sys/fs/cgroup/pids")
    pattern = "resources.pids: this host has no pids cgroup controller.*leave the limit out"
    assert_refused(site, host, "pids", pattern, resources={"pids": 9})
    assert run(site, host, {"command": ["true"], "resources": {"cpus": 1}}) == ["exit code 0"]


@pytest.fixture
def user(tmp_path):
    site = UserSite(tmp_path)
    yield site
    assert site.close() == []


def limited(user, kind):
    """The account, beneath a user namespace of its own that allows no more of this kind."""
    outer = ["unshare", "--map-current-user", "--keep-caps", "sh", "-ec"]
    script = f"echo 0 >/proc/sys/user/max_{kind}_namespaces"
    powerless = 'exec setpriv --ambient-caps=-all --inh-caps=-all "$@"'
    user.account.outside("/etc/subuid").write_text("")
    return user.account.command(*outer, f"{script}\n{powerless}", "sh")


def test_a_host_that_allows_no_user_namespace(user):
    assert_refused(user, limited(user, "user"), "ids", "sysctl -w user.max_user_namespaces=")


def test_a_host_that_allows_no_network_namespace_runs_on_the_hosts_network(user):
    refused, ran = run(user, limited(user, "net"), PULLED, {"command": "true", "network": "host"})
    assert re.search('user.max_net_namespaces=.*"network": "host"', refused)
    assert ran == "exit code 0"


def test_apparmors_rule_gets_a_profile_for_this_interpreter(user):
    """A filter plays the rule, and a tmpfs its sysctl: few kernels have either."""
    sysctl = "/proc/sys/kernel"
    script = f"""boot=$(cat {sysctl}/random/boot_id); mount -n -t tmpfs -o mode=755 none {sysctl}
        umask 022; mkdir {sysctl}/random; echo $boot >{sysctl}/random/boot_id
        echo 1 >{sysctl}/apparmor_restrict_unprivileged_userns"""
    enter, mounts, *become = user.account.command()
    host = [enter, mounts, *after(script), sys.executable, "-c", HIDE_CALL, "unshare", *become]
    python = re.escape(str(Path(sys.executable).resolve()))
    assert_refused(user, host, "ids", f'AppArmor.*"{python}".*userns,.*/etc/apparmor.d/')


def test_a_node_that_the_host_lacks_is_named_unless_nothing_needs_it(user):
    driver = make_driver(user.path / "driver", gpus=1)
    user.settings["nvidia_driver_root"] = str(driver.root)
    gpu = {"resources": {"gpus": 1}, "env": {"NVIDIA_DRIVER_CAPABILITIES": "all"}}
    (driver.root / "dev/nvidia-uvm-tools").unlink()
    (driver.root / "dev/nvidia-modeset").unlink()
    assert run(user, user.account.command(), {"command": "nvidia-smi -L", **gpu}) == ["exit code 0"]
    (driver.root / "dev/nvidiactl").unlink()
    pattern = "nvidiactl is missing.*nvidia-modprobe -c 255"
    assert_refused(user, user.account.command(), "gpu container", pattern, **gpu)


def test_doctor_tells_a_user_its_ids_and_that_other_gpus_are_not_denied(user):
    checks = doctor(user, user.account.command())
    ids = user.account.subordinate_ids
    assert f"subordinate uids {ids[0]}-{ids[-1]}" in checks["ids"][1]
    assert "absent and not denied" in checks["devices"][1]
    assert checks["container"][0] == checks["seccomp"][0] == "ok"
    assert "failed" not in {result for result, _ in checks.values()}
    assert not list(user.path.glob("asynccontainer-doctor-*"))
    user.account.outside("/etc/subuid").write_text("")
    assert "/etc/subuid" in doctor(user, user.account.command())["ids"][1]
