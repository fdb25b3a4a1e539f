"""Mesos tasks and Marathon apps, launched from the command line."""

import json
import signal
from subprocess import DEVNULL, PIPE, Popen

import pytest

from tests.cli.helpers import POLITE, ask, assert_refused
from tests.support.images import busybox_image

needs_caps = pytest.mark.needs_cgroup("cpu", "memory", "pids")


def app(site, cmd, **fields):
    return site.spec_file({"id": "/a/b", "cmd": cmd, **fields})


def test_a_task_and_its_converted_spec_run_the_same(site):
    image = busybox_image(site.path / "image", Entrypoint=["false"], User="7").reference
    (site.path / "input").write_text("fetched\n")
    task = site.spec_file(
        {
            "task_id": {"value": "t1"},
            "health_check": {"type": "TCP"},
            "command": {
                "shell": False,
                "value": "/bin/busybox",
                "arguments": ["sh", "-c", "id -u; pwd; cat input; touch /out/a; ls out; exit 3"],
                "uris": [{"value": str(site.path / "input")}],
            },
            "container": {
                "type": "MESOS",
                "mesos": {"image": {"type": "DOCKER", "docker": {"name": image}}},
                "volumes": [{"host_path": "out", "container_path": "/out", "mode": "RW"}],
            },
        }
    )
    assert site.cli("pull", "-q", image).returncode == 0
    converted = site.cli("convert", task)
    warning = "asynccontainer: warning: these fields of the Mesos task have no effect here: "
    assert converted.stderr == f"{warning}health_check.TCP\n"
    assert site.cli("validate", "-", input=converted.stdout).stdout == (
        site.cli("validate", task).stdout
    )
    for source, stderr in ((task, converted.stderr), ("-", "")):
        done = site.cli("launch", "--rm", source, input=converted.stdout)
        assert (done.returncode, done.stderr) == (3, stderr)
        assert done.stdout.split() == ["0", "/mnt/mesos/sandbox", "fetched", "a"]


@needs_caps
def test_persistent_volumes_outlast_their_instances(site):
    volumes = [
        {"containerPath": "data", "mode": "RW", "persistent": {"size": 1}},
        {"containerPath": "again", "hostPath": "data", "mode": "RO"},
    ]
    script = "printf ${MESOS_TASK_ID##*-} >> data/runs; cat again/runs; echo"
    path = app(site, script, instances=2, container={"type": "MESOS", "volumes": volumes})
    for expected in (["1", "2"], ["11", "22"]):
        done = site.cli("launch", "--rm", path)
        assert sorted(done.stdout.split()) == expected, done.stderr


@needs_caps
def test_a_command_check_sees_the_apps_sandbox_and_ports(site):
    command = {"value": 'test "$(cat port)" = "${PORT0:?}"'}
    check = {"protocol": "COMMAND", "command": command, "intervalSeconds": 0.1}
    path = app(site, "echo $PORT0 > port; sleep 1000", healthChecks=[check])
    assert site.cli("launch", "-d", path).returncode == 0
    after = site.spec_file({"command": ["true"], "after": ["b.a:healthy"], "queue_timeout": 30})
    assert site.cli("launch", "--rm", after).returncode == 0


@needs_caps
def test_instances_in_the_foreground_keep_lines_whole_and_give_the_first_failure(site):
    script = "n=${MESOS_TASK_ID##*-}; printf $n; printf :$((PORT0 > 0)); exit $((n - 1))"
    done = site.cli("launch", "--rm", app(site, script, instances=3))
    assert (done.returncode, sorted(done.stdout.split())) == (1, ["1:1", "2:1", "3:1"])
    assert "b.a-3: exit code 2" in done.stderr
    none = site.cli("launch", app(site, "exit 1", instances=0))
    assert (none.returncode, none.stdout) == (0, "")
    assert ask(site, "ps", "-a") == []


@needs_caps
def test_instances_have_their_own_ports_and_one_ctrl_c_stops_all(site):
    script = POLITE.replace("echo up", "echo $PORT")
    path = app(site, script, instances=2, taskKillGracePeriodSeconds=600)
    with site.popen("launch", path, stdout=PIPE) as client:
        assert len({int(client.stdout.readline()) for _ in range(2)}) == 2
        client.send_signal(signal.SIGINT)
        assert client.communicate()[0] == b"bye\nbye\n"
    assert client.returncode == 7


@needs_caps
def test_ctrl_c_stops_more_instances_than_the_soft_limit_on_open_files(site):
    command = site.command("launch", app(site, POLITE, instances=12))
    limited = ["sh", "-c", 'ulimit -Sn 12; exec "$@"', "sh", *command]
    with site.own(Popen(limited, env=site.env, stdin=DEVNULL, stdout=PIPE)) as client:
        assert [client.stdout.readline() for _ in range(12)] == [b"up\n"] * 12
        client.send_signal(signal.SIGINT)
        client.communicate()
    assert ask(site, "ps") == []


@needs_caps
def test_detached_instances_start_all_or_none(site):
    path = app(site, "sleep 1000", instances=2)
    statuses = ask(site, "launch", "-d", "--name", "web", path)
    assert [status["name"] for status in statuses] == ["web-1", "web-2"]
    assert site.cli("rm", "-f", "web-1").returncode == 0
    assert_refused(site.cli("launch", "-d", "--name", "web", path), 125, "web-2")
    assert [status["name"] for status in ask(site, "ps", "-a")] == ["web-2"]
    assert json.loads(site.cli("convert", path).stdout).get("name") is None
