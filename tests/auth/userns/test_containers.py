import os
import socket

import psutil

from tests.auth.userns.helpers import (
    attempt,
    detach,
    lines,
    owners,
    with_a_single_id,
    with_subordinate_ids,
)
from tests.cli.helpers import ask, assert_refused
from tests.support.agents import agent_pid
from tests.support.gate import Watched
from tests.support.site import sh


def test_the_containers_root_is_the_user_and_nothing_runs_as_the_hosts_root(site, gate):
    script = "id -u; hostname; echo new > /etc/new; cat /etc/new; ls /sys/class/net; hold a; exit 7"
    status = detach(site, gate.spec(script, "a", hostname="inside"))
    init = psutil.Process(status["pid"])
    for process in (init, init.parent(), psutil.Process(agent_pid(site))):
        assert set(process.uids()) == {site.account.uid}
    gate.open("a")
    assert site.cli("wait", status["id"]).returncode == 7
    assert site.cli("logs", status["id"]).stdout.split() == ["0", "inside", "new", "lo"]


def test_files_written_to_a_volume_are_the_users_whoever_the_container_is(site):
    volume = site.account.give(site.path / "volume")
    volume.chmod(0o700)
    for user in ("0:0", "1000:50", "65534:65534"):
        script = f"echo $(id -u):$(id -g); mkdir /v/{user}; touch /v/{user}/file"
        assert lines(site, sh(script, user=user, volumes=[f"{volume}:/v"])) == [user]
        written = (volume / user / "file").stat()
        assert (written.st_uid, written.st_gid) == (site.account.uid, site.account.gid)
    assert owners(volume) == {site.account.uid}


def test_a_volume_gives_what_the_user_and_its_groups_may_do_and_no_more(site):
    volume = site.path / "volume"
    volume.mkdir()
    for name, gid in (("project", site.account.extra_gid), ("roots", 0)):
        (volume / name).mkdir()
        os.chown(volume / name, 0, gid)
        (volume / name).chmod(0o770)
    script = "for each in /v/*; do touch $each/file && echo $each; done; true"
    for user in ("0", "1000"):
        assert lines(site, sh(script, user=user, volumes=[f"{volume}:/v"])) == ["/v/project"]


def test_a_read_only_volume_and_root_stay_so(site):
    volume = site.account.give(site.path / "volume")
    script = "for each in /v /etc /usr /tmp; do touch $each/file && echo $each; done"
    assert lines(site, sh(script, read_only=True, volumes=[f"{volume}:/v:ro"])) == ["/tmp"]


def test_a_volume_that_the_user_cannot_reach_is_refused(site):
    (site.path / "roots").mkdir(0o700)
    (site.path / "roots/volume").mkdir()
    done = attempt(site, sh("true", volumes=[f"{site.path}/roots/volume:/v"]))
    assert_refused(done, 125, "Permission denied")


def test_another_user_has_no_capability_and_is_stopped_like_any_container(site):
    assert lines(site, sh("grep CapEff /proc/self/status", user="1000")) == [f"CapEff:\t{0:016}"]
    status = detach(site, sh("exec sleep 600", user="1000"))
    init = Watched(status["pid"])
    assert site.cli("stop", status["id"]).returncode == 0
    assert init.has_ended()
    assert ask(site, "inspect", status["id"])["exit_code"] == 143


@with_subordinate_ids
def test_another_user_without_a_volume_has_a_subordinate_id(site):
    status = detach(site, sh("echo up; exec sleep 600", user="1000"))
    assert site.popen("logs", "-f", status["id"]).stdout.readline() == b"up\n"
    [command] = psutil.Process(status["pid"]).children()
    assert set(command.uids()) == {site.account.subordinate_ids[1000 - 1]}


@with_subordinate_ids
def test_a_subordinate_id_is_in_neither_roots_group_nor_the_host_users(site):
    assert lines(site, sh("id -G", user="1234:1234")) == ["1234"]


def test_the_hosts_network_is_reached_only_when_asked_for(site):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"ls /sys/class/net; echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        spec = {"command": ["bash", "-c", script]}
        assert "refused" in attempt(site, spec).stderr
        assert "lo" in lines(site, spec | {"network": "host"})
        with server.accept()[0] as connection:
            assert connection.recv(16) == b"hello\n"


def test_the_standard_devices_work_and_the_filter_applies(site):
    script = """head -c 3 /dev/zero | wc -c; echo > /dev/null; echo shm > /dev/shm/a; cat /dev/shm/a
        echo out > /dev/stdout; grep Seccomp: /proc/self/status"""
    for user in ("0", "1000"):
        assert lines(site, sh(script, user=user)) == ["3", "shm", "out", "Seccomp:\t2"]


@with_a_single_id
def test_limits_are_refused_without_a_delegated_cgroup(site, gate):
    for name, value in {"cpus": 1, "memory": "64M", "pids": 20}.items():
        done = attempt(site, gate.spec("mark ran", resources={name: value}))
        assert_refused(done, 125, f"cannot enforce resources.{name}")
    assert gate.marks == []


def test_whatever_a_container_leaves_can_be_removed(site):
    script = """mkdir -p /a/b/c /tmp/d; touch /a/b/c/file /tmp/d/file
        chown -R 1234:1234 /a/b; chmod 0 /a/b/c/file /a/b/c /a/b /a /tmp/d"""
    done = site.cli("launch", "--name", "untidy", site.spec_file(sh(script)))
    assert done.returncode == 0, done.stderr
    ids = site.account.subordinate_ids
    assert owners(site.state_dir) == {site.account.uid, *ids[1233:1234]}
    site.cli("agent", "stop")
    assert site.cli("rm", "untidy").returncode == 0
    assert os.listdir(site.state_dir / "containers") == []
    assert owners(site.state_dir) == {site.account.uid}
