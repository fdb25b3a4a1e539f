import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.site import sh


def cut(path, fraction):
    os.truncate(path, int(path.stat().st_size * fraction))


@pytest.mark.parametrize("fraction", [0.5, 0])
def test_r3_damaged_files_of_a_running_container_are_named(rig, gate, fraction):
    rig.start()
    damaged = rig.launch(gate.spec("seq 100; hold up; hold a; echo end; exit 3", "up", "a"), gpus=1)
    other = rig.launch(sh("exec sleep 600"), gpus=1)
    gate.open("up")
    next(rig.client.logs(damaged["id"], follow=True))
    rig.kill()
    for path in rig.folder(damaged).rglob("*"):
        if path.is_file():
            cut(path, fraction)
    rig.start()
    assert str(rig.folder(damaged) / "log") in rig.status(damaged)["message"]
    assert rig.status(other) == other
    waiter = rig.launch(sh("true"), gpus=1)
    assert waiter["state"] == "queued"
    gate.open("a")
    assert (rig.wait(damaged)["exit_code"], rig.wait(waiter)["exit_code"]) == (3, 0)
    assert rig.output(damaged).endswith(b"end\n")


def test_r3_a_damaged_exit_record_is_named_and_no_code_is_made_up(rig, gate):
    rig.start()
    status = rig.launch(gate.spec("hold a", "a"), gpus=1)
    supervisor = rig.supervisor(status)
    rig.kill()
    gate.open("a")
    supervisor.wait()
    os.truncate(rig.folder(status) / "exit", 20)
    rig.start()
    status = rig.status(status)
    assert (status["reason"], status["exit_code"], rig.holders()) == ("lost", None, [])
    assert f"{rig.folder(status)}/exit is damaged" in status["message"]


def test_a_container_whose_folder_is_gone_can_still_be_stopped(rig):
    rig.start()
    status = rig.launch(sh("exec sleep 600"), gpus=1)
    rig.kill()
    for name in ("control.sock", "log", "exit"):
        (rig.folder(status) / name).unlink()
    rig.start()
    assert (rig.status(status)["state"], rig.holders()) == ("running", [status["id"]])
    assert rig.client.call("stop", ref=status["id"])["state"] == "terminated"


@pytest.mark.parametrize(
    "harm",
    [
        lambda rig, status: rig.sql("REPLACE INTO containers VALUES (?, '{')", status["id"]),
        lambda rig, status: rig.edit_record(status, lambda record: record.update(spec=5)),
        lambda rig, status: rig.edit_record(status, lambda record: record.update(attempt="x")),
    ],
    ids=["not JSON", "spec", "attempt"],
)
def test_an_unreadable_record_is_set_aside_and_keeps_its_gpus_while_it_runs(rig, gate, harm):
    rig.start()
    running = rig.launch(gate.spec("mark ran; hold a; exit 3", "a", restart="always"), gpus=2)
    queued = rig.launch(gate.spec("mark never"), gpus=1)
    sound = rig.launch(sh("true"), gpus=1)
    rig.client.stop_agent()
    harm(rig, running)
    harm(rig, queued)
    rig.start()
    assert (rig.status(running)["state"], rig.status(sound)["state"]) == ("running", "queued")
    assert rig.holders() == [running["id"]] * 2
    assert str(rig.folder(queued) / "record.damaged") in rig.wait(queued)["message"]
    assert (rig.folder(queued) / "record.damaged").read_bytes()
    gate.open("a")
    assert (rig.wait(running)["exit_code"], rig.wait(sound)["exit_code"]) == (3, 0)
    assert gate.marks == ["ran"]


def test_an_outcome_that_cannot_be_read_is_taken_from_the_exit_record_again(rig):
    rig.start()
    status = rig.wait(rig.launch(sh("exit 4")))
    rig.client.stop_agent()
    rig.edit_record(status, lambda record: record["outcome"].update(reason="expired"))
    rig.start()
    assert rig.wait(status)["exit_code"] == 4


def test_input_that_was_given_is_not_awaited_again_after_a_crash(rig, site, gate):
    rig.start()
    script = "cat; mark read; hold a; exit 1"
    spec = site.spec_file(gate.spec(script, "a", restart="on-failure:1", name="reader"))
    with open(os.devnull, "rb") as nothing:
        client = site.popen("launch", "-i", spec, stdin=nothing)
    with open(gate.path / "a", "w"):
        client.kill()
        client.wait()
        rig.kill()
    rig.start()
    gate.open("a")
    assert gate.marks == ["read", "read"]


def foreign(rig):
    origin = {"token": "t", "machine": "other", "hostname": "elsewhere", "boot": "other"}
    rig.sql("UPDATE origin SET value = ?", json.dumps(origin))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda rig: (rig.site.state_dir / "state.db").write_bytes(b"rubbish" * 999), "damaged"),
        (lambda rig: cut(rig.site.state_dir / "state.db", 0.5), "damaged"),
        (lambda rig: cut(rig.site.state_dir / "state.db", 0), "damaged"),
        (lambda rig: rig.sql("PRAGMA user_version = 999"), "from a later release"),
        (foreign, "belongs to the host 'elsewhere'"),
    ],
    ids=["rubbish", "halved", "emptied", "later", "foreign"],
)
def test_a_database_that_cannot_be_trusted_is_refused_and_nothing_is_destroyed(
    rig, site, harm, cause
):
    rig.start()
    status = rig.launch(sh("exec sleep 600"))
    rig.client.stop_agent()
    database, backup = site.state_dir / "state.db", site.path / "backup"
    shutil.copy(database, backup)
    harm(rig)
    harmed = database.read_bytes()
    refusal = site.cli("agent")
    unchanged = database.read_bytes() == harmed
    shutil.copy(backup, database)
    assert (refusal.returncode, unchanged) == (1, True)
    assert cause in refusal.stderr
    assert str(database) in refusal.stderr
    assert len(refusal.stderr.splitlines()) <= 2
    rig.start()
    assert rig.status(status) == status


@pytest.mark.parametrize(
    "restart", ["", "kill -9 $agent; wait $agent; start"], ids=["up", "killed"]
)
@pytest.mark.needs_root("it mounts a file system")
def test_r2_a_full_disk_can_be_looked_at_and_mended(rig, site, restart):
    site.state_dir.mkdir()
    fill = sh("cat /dev/zero > /big; exit 8", name="filler", resources={"gpus": 2})
    after = sh("echo works", resources={"gpus": 2}, queue_timeout=0)
    script = f"""
        ac() {{ "$0" -m asynccontainer "$@"; }}
        start() {{ "$0" -m asynccontainer agent > "$ready" & agent=$!; read _ < "$ready"; }}
        ready="$1/../ready"; ready=$(realpath "$ready"); mkfifo "$ready"
        mount -t tmpfs -o size=8m,mode=700 tmpfs "$1"
        start
        ac launch "$2"; echo $?
        cat /dev/zero >> "$1"/containers/*/upper/big
        {restart}
        ac ps -a | grep -c filler
        ac rm filler; echo $?
        ac launch --rm "$3"
        ac agent stop
    """
    arguments = [sys.executable, site.state_dir, site.spec_file(fill), site.spec_file(after)]
    command = ["unshare", "--mount", "bash", "-c", script, *arguments]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["8", "1", "0", "works"], done.stderr
