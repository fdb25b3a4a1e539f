"""Arrays, dependencies and preemption as a user steers them from the command line."""

import json
import signal
import subprocess
from subprocess import PIPE

import pytest

from asynccontainer.cli import codes
from asynccontainer.cli.display.narration import GroupNarrator, Narrator
from tests.cli.helpers import ask, assert_refused, detach, spec
from tests.cli.terminal import on_terminal
from tests.cli.test_tables import LONG_NAME, row_of, shown
from tests.support.driver import make_driver

INDEX = "$ASYNCCONTAINER_ARRAY_INDEX"
FOREVER = "exec sleep 600"
GPU = {"gpus": 1}


@pytest.fixture
def one_gpu(site):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver", gpus=1).root)


def names(site, *filters):
    return [each["name"] for each in ask(site, "ps", *(f"--filter={each}" for each in filters))]


def test_wait_exits_as_the_first_failure_and_ps_filters_by_the_end(site):
    for name, code in (("a", 0), ("b", 3), ("c", 4)):
        detach(site, f"exit {code}", name=name)
    detach(site, "true", name="d", after=["b"])
    assert site.cli("wait", "a", "a").returncode == 0
    done = site.cli("wait", "--json", "a", "c", "b", "d")
    assert done.returncode == 4
    assert [each["exit_code"] for each in json.loads(done.stdout)] == [0, 4, 3, None]
    assert "c: exit code 4" in done.stderr
    assert ask(site, "wait", "a")["name"] == "a"
    assert_refused(site.cli("wait", "d"), 125, "b")
    assert_refused(site.cli("wait", "a", "nobody"), 125, "'nobody'")
    assert names(site, "exited=3", "exited=0") == ["a", "b"]
    assert names(site, "reason=cancelled") == ["d"]
    assert names(site, "reason=exited", "owner=nobody") == []
    assert_refused(site.cli("ps", "-f", "reason=bored"), 2, "unknown reason")


def test_wait_knows_the_code_of_a_container_that_has_removed_itself(site, gate):
    site.cli("launch", "-d", "--name=first", site.spec_file(gate.spec("hold go", "go")))
    site.cli("launch", "-d", "--rm", spec(site, "exit 5", name="second", after=["first"]))
    with site.popen("wait", "first", "second", stderr=PIPE) as waiter:
        assert b"second is queued" in waiter.stderr.readline()
        gate.open("go")
        assert waiter.wait() == 5


def test_wait_for_an_array_fails_although_the_member_that_failed_has_been_removed(site):
    detach(site, f"exit $(({INDEX} == 0 ? 3 : 0))", name="sweep", array=2)
    assert site.cli("wait", "sweep").returncode == 3
    site.cli("rm", "sweep-0")
    assert_refused(site.cli("wait", "sweep"), 1, "sweep-0 ended with exit code 3")
    assert site.cli("wait", "sweep-1").returncode == 0


@pytest.mark.parametrize("name", ["sweep", None])
def test_what_a_detached_array_prints_serves_wait_after_and_rm(site, name):
    array = detach(site, f"exit {INDEX}", array=3, name=name)
    last = detach(site, "true", after=[f"{array}:failed"])
    assert site.cli("wait", array).returncode == 1
    assert site.cli("wait", last).returncode == 0
    assert names(site, f"array={array}", "state=terminated") == [f"{array}-{n}" for n in range(3)]
    assert_refused(site.cli("logs", array), 1, f"{array}-0")
    assert site.cli("rm", array).returncode == 0
    assert site.cli("ps", "-aq").stdout.split() == [last]


@pytest.mark.parametrize("command", ["stop", "kill"])
def test_ending_an_array_starts_no_member_and_minds_none_that_has_ended(site, command):
    detach(site, f"[ {INDEX} = 0 ] || {FOREVER}", name="sweep", array=50, array_limit=1)
    site.cli("wait", detach(site, "true", after=["sweep-1:started"]))
    assert_refused(site.cli("rm", "sweep"), 1, "49 live members")
    assert site.cli("kill", "-s", "CONT", "sweep").returncode == 0
    done = site.cli(command, "sweep")
    assert (done.returncode, done.stderr) == (0, "")
    finals = json.loads(site.cli("wait", "--json", "sweep").stdout)
    assert [bool(each["started"]) for each in finals] == [True] * 2 + [False] * 48


def test_an_attached_array_outnumbers_the_limit_on_open_files(site):
    site.start_agent()
    file = spec(site, f"echo {INDEX}; [ {INDEX} != 7 ]", array=30, array_limit=4)
    limited = ["sh", "-c", 'ulimit -n 24; exec "$@"', "sh", *site.command("launch", "--rm", file)]
    done = subprocess.run(limited, env=site.env, capture_output=True, text=True)
    assert (done.returncode, sorted(map(int, done.stdout.split()))) == (1, [*range(30)])
    assert site.cli("ps", "-aq").stdout == ""
    assert_refused(site.cli("launch", "-i", file), 125, "add -d")


def test_ctrl_c_cancels_a_whole_array(site):
    file = spec(site, f"echo up; {FOREVER}", array=300, array_limit=1)
    with site.popen("launch", "--rm", file, stdout=PIPE, stderr=PIPE) as client:
        assert client.stdout.readline() == b"up\n"
        client.send_signal(signal.SIGINT)
        rest, said = client.communicate()
    assert (client.returncode, rest) == (130, b"")
    assert len(said.splitlines()) < 10
    assert site.cli("ps", "-aq").stdout == ""


@pytest.mark.usefixtures("one_gpu")
def test_an_attached_client_rides_through_a_preemption(site, gate):
    script = (
        "[ -e /ran ] && { echo again; exit 6; }; touch /ran; "
        "trap 'echo saved; exit 1' TERM; echo up; sleep 600 & wait"
    )
    file = spec(site, script, resources=GPU, preemptible=True)
    with site.popen("launch", file, stdout=PIPE, stderr=PIPE) as client:
        assert client.stdout.readline() == b"up\n"
        urgent = gate.spec("hold go", "go", name="urgent", resources=GPU, priority=1)
        assert site.cli("launch", "-d", site.spec_file(urgent)).returncode == 0
        assert b"urgent" in next(line for line in client.stderr if b"was preempted" in line)
        gate.open("go")
        assert (client.stdout.read(), client.wait()) == (b"saved\nagain\n", 6)


@pytest.mark.usefixtures("one_gpu")
def test_a_terminal_is_joined_again_after_a_preemption(site):
    script = "[ -e /ran ] && echo again; touch /ran; echo up; read code; exit $code"
    file = spec(site, script, resources=GPU, preemptible=True, stop_grace=0)
    with on_terminal(site, "launch", "-it", file) as terminal:
        terminal.expect("up")
        detach(site, "true", resources=GPU, priority=1)
        terminal.expect("again")
        terminal.press(b"6\n")
        assert terminal.finish() == 6


@pytest.mark.usefixtures("one_gpu")
def test_queue_shows_requests_and_starts_in_80_columns(site):
    detach(site, FOREVER, resources=GPU, timeout="3h")
    id = detach(site, "true", name=LONG_NAME, resources=GPU, timeout="2h", preemptible=True)
    [waiting] = ask(site, "queue")
    row = row_of(site.cli("queue").stdout.splitlines(), id)
    assert f"{waiting['owner']}  " in row
    assert row.endswith(f"1 GPU, for 2h, preemptible  in 3h  {waiting['message']}")
    assert "in 3h" in row_of(shown(site, "queue"), id)


@pytest.mark.usefixtures("one_gpu")
def test_update_moves_a_whole_array_up_the_queue(site):
    detach(site, FOREVER, resources=GPU)
    detach(site, "true", name="early", resources=GPU)
    detach(site, "true", name="late", resources=GPU, array=2, timeout="1h")
    done = site.cli("update", "late", "--priority", "3", "--timeout", "none")
    assert (done.returncode, done.stderr) == (0, "")
    order = [(each["name"], each["request"]["timeout"]) for each in ask(site, "queue")]
    assert order == [("late-0", None), ("late-1", None), ("early", None)]
    assert_refused(site.cli("update", "late"), 2, "--priority")
    assert_refused(site.cli("update", "late", "--timeout", "soon"), 1, "soon")


@pytest.mark.usefixtures("one_gpu")
def test_the_spec_that_ran_can_be_launched_again(site, tmp_path):
    detach(site, "true", name="before")
    fields = {
        "name": "job",
        "env": {"A": "é $b"},
        "workdir": "/data",
        "hostname": "box",
        "resources": {"gpus": {"share": "1/3", "min_memory": "1G"}, "shm": "8M"},
        "volumes": [f"{tmp_path}:/data:ro"],
        "tmpfs": [{"target": "/scratch", "size": "1M", "mode": "700"}],
        "sandbox": "/sandbox",
        "devices": ["/dev/null"],
        "capabilities": {"drop": ["ALL"], "add": ["CHOWN"]},
        "rlimits": {"nofile": [100, 200]},
        "labels": {"a": "b"},
        "after": ["before:ended"],
        "restart": "on-failure:2",
        "timeout": "1h",
        "queue_timeout": "1h",
        "stop_grace": 0,
        "priority": -2,
        "preemptible": True,
        "read_only": True,
    }
    file = spec(site, 'echo "$A"', **fields)
    assert site.cli("launch", file).stdout == "é $b\n"
    first, text = ask(site, "inspect", "job"), site.cli("inspect", "--spec", "job").stdout
    assert site.cli("validate", "-", input=text).stdout == site.cli("validate", file).stdout
    assert site.cli("launch", "-", input=text).stdout == "é $b\n"
    second = ask(site, "inspect", "job")
    assert (second["id"] != first["id"], second["spec"]) == (True, first["spec"])


@pytest.mark.parametrize("narrator", [Narrator, GroupNarrator])
@pytest.mark.parametrize("user", ["root", "ada"])
def test_only_a_stop_by_another_user_is_told(capfd, narrator, user):
    status = {"name": "job", "state": "terminated", "reason": "stopped", "exit_code": 0}
    status |= {"owner": "ada", "stopped_by": user, "message": None, "progress": [], "started": "x"}
    narrator().tell(status)
    assert (f"stopped by {user}" in capfd.readouterr().err) == (user == "root")


def test_an_idle_container_fails_even_if_it_ends_politely():
    assert codes.of_container({"reason": "idle", "exit_code": 0, "exec_error": None}) == 124


def test_completion_knows_arrays_conditions_and_reasons(site):
    def offered(line):
        return site.cli("completion", "zsh", f"--line=asynccontainer {line}").stdout.split()

    detach(site, "true", name="sweep", array=1)
    assert offered("update sw") == offered("run --after sw") == ["sweep", "sweep-0"]
    assert offered("run --after=sweep:f") == ["--after=sweep:failed"]
    assert offered("ps -f reason=c") == ["reason=cancelled"]
