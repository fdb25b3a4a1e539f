"""Quotas, fairness and reloading, with real accounts on the stand-in's GPUs."""

import json
import signal

import pytest

from asynccontainer.client.blocking import Client
from tests.auth.members.test_apart import ask
from tests.support.agents import kill_agent
from tests.support.driver import MockGpu, MockSlice, make_driver

# Launches each spec in turn, and prints its status or why it was refused.
LAUNCH = """
import json, os, sys
from asynccontainer.client.blocking import Client
from asynccontainer.protocol.frames import new_id
from asynccontainer.errors import Error
client = Client({"socket": os.environ["ASYNCCONTAINER_SOCKET"]})
for spec in json.loads(sys.argv[1]):
    try:
        id = client.call("submit", id=new_id(), spec=spec)["id"]
        print(json.dumps(client.call("launched", ref=id)))
    except Error as error:
        print(json.dumps({"state": "refused", "message": str(error)}))
"""


def job(gpus=0, script="exec sleep 600", **fields):
    return {"command": ["/bin/sh", "-c", script], "resources": {"gpus": gpus}, **fields}


def launch(person, *specs):
    done = person.python(LAUNCH, json.dumps(specs))
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def states(statuses):
    return [status["state"] for status in statuses]


def give_gpus(team, gpus):
    team.settings["nvidia_driver_root"] = str(make_driver(team.path / "driver", gpus=gpus).root)


class Root(Client):
    def stop(self, status):
        self.call("stop", ref=status["id"], grace=0)

    def until(self, status, state, saying=""):
        for now in self.changes(status["id"]):
            if now["state"] == state and saying in (now["message"] or ""):
                return now
        pytest.fail(f"it ended otherwise: {now}")


@pytest.fixture
def root(team):
    return Root({"socket": team.socket})


def test_gpus_are_counted_in_parts_and_across_a_restart_and_a_quota_blocks_nobody(team, root):
    give_gpus(team, [MockGpu(), MockGpu(), MockGpu(slices=[MockSlice("3g.40gb")])])
    config = "[quotas.default]\ngpus = 1\n"
    agent = team.serve(config)
    specs = job(2), job("all"), job({"share": 0.5}), job({"mig": "3g.40gb"}), job(1), job()
    two, every, half, part, whole, _ = statuses = launch(team.alice, *specs)
    assert states(statuses) == ["refused", "refused", "running", "running", "queued", "running"]
    assert "2 GPUs can never fit alice's quota (gpus = 1)" in two["message"]
    assert "can never fit" in every["message"]
    binds = "alice's quota (gpus = 1): it needs 1 GPU, with 0.929 in use"
    assert binds in whole["message"]

    kill_agent(team, agent)
    team.serve(config)
    root.until(whole, "queued", binds)
    [bobs] = launch(team.bob, job(1))
    assert bobs["state"] == "running"
    root.stop(bobs)
    root.stop(half)
    root.until(whole, "queued", "with 0.429 in use")
    root.stop(part)
    root.until(whole, "running")


def test_counts_and_priority_bind_members_by_their_most_specific_table_and_never_root(team, root):
    team.serve(
        "[quotas.default]\ncontainers = 1\nqueued = 1\n"
        "[quotas.groups.project]\npriority = 5\n[quotas.users.carol]\nqueued = 0\n"
    )
    high, first, second, third = launch(team.alice, job(priority=6), job(priority=5), job(), job())
    assert states([high, first, second, third]) == ["refused", "running", "queued", "refused"]
    assert "alice's quota (priority = 5)" in high["message"]
    assert "alice's quota (containers = 1)" in second["message"]
    assert "alice's quota (queued = 1)" in third["message"]
    assert states(launch(team.bob, job(priority=1))) == ["refused"]
    runs, may_not_wait = launch(team.carol, job(), job())
    assert (runs["state"], may_not_wait["reason"]) == ("running", "launch_failed")
    assert "carol's quota (queued = 0)" in may_not_wait["message"]
    for id in ("a" * 12, "b" * 12):
        root.call("submit", id=id, spec=job(priority=99))
        assert root.call("launched", ref=id)["state"] == "running"

    root.stop(first)
    root.until(second, "running")
    assert states(launch(team.alice, job())) == ["queued"]


def test_the_longest_run_caps_a_timeout_and_covers_every_restart(team, root):
    team.serve("[quotas.default]\nlongest_run = 0.5\n")
    specs = job(), job(timeout=600), job(restart="always"), job(0, "true", restart="always")
    *cut, quick, shorter = launch(team.alice, *specs, job(timeout=0.1))
    for status in cut:
        ended = root.until(status, "terminated", "alice's quota (longest_run = 0.5 s)")
        assert (ended["reason"], ended["restarts"]) == ("timeout", 0)
    assert root.until(quick, "terminated")["restarts"] <= 3
    root.until(shorter, "terminated", "its timeout of 0.1 s")


def test_one_request_goes_before_the_many_of_a_user_who_has_had_more(team, root):
    give_gpus(team, 1)
    team.serve()
    holder, *many = launch(team.alice, *[job(1)] * 20)
    [one] = launch(team.bob, job(1))
    assert [each["id"] for each in root.call("gpu_queue")] == [each["id"] for each in (one, *many)]
    root.stop(holder)
    root.until(one, "running")
    root.stop(one)
    root.until(many[0], "running")


def test_a_hangup_reloads_the_quotas_and_a_bad_file_changes_nothing(team, root):
    give_gpus(team, 2)
    agent = team.serve("[quotas.default]\ngpus = 1\n")

    def reload(config):
        team.config.write_text(config)
        agent.send_signal(signal.SIGHUP)
        return next(line for line in map(bytes.decode, agent.stderr) if "reloaded" in line)

    first, second = launch(team.alice, job(1), job(1))
    for config, place in [
        ("[quotas.default]\ngpus = 2\n[quotas.users.bob]\ngpus = -1\n", "quotas.users.bob.gpus"),
        ("[quotas.default]\ngpus = 2\n[quotas.groups.nosuch]\n", "quotas.groups.nosuch"),
        ("[quotas.default]\ngpus = 2\nqueued\n", "line 3"),
    ]:
        said = reload(config)
        assert "nothing has changed" in said
        assert place in said
        checked = team.cli("agent", "--check", "--config", team.config)
        assert checked.returncode != 0
        assert place in checked.stderr
    root.until(second, "queued", "(gpus = 1)")

    assert "restart" not in reload("[quotas.default]\ngpus = 0\n")
    root.until(second, "queued", "(gpus = 0)")
    root.until(first, "running")
    said = reload('resources = "cpus:1"\n[quotas.default]\ngpus = 2\n')
    assert "restart the agent for the change to resources" in said
    root.until(second, "running")


def test_the_shorter_idle_timeout_binds_and_a_hangup_reloads_the_quotas(team, root):
    give_gpus(team, 2)
    agent = team.serve('[quotas.default]\nidle_timeout = "1h"\n')
    patient, hasty, plain = launch(
        team.alice, job(1, idle_timeout="2h"), job(1, idle_timeout=1), job()
    )
    assert "its spec allows" in root.call("wait", ref=hasty["id"])["message"]
    team.config.write_text("[quotas.default]\nidle_timeout = 1\n")
    agent.send_signal(signal.SIGHUP)
    ended = root.call("wait", ref=patient["id"])
    assert ended["reason"] == "idle"
    assert "alice's quota allows (idle_timeout = 1 s)" in ended["message"]
    root.until(plain, "running")


def test_an_update_stays_within_the_quota(team, root):
    team.serve('[quotas.default]\nmemory = "96M"\ncpus = 1\nlongest_run = 5\n')
    spec = job() | {"resources": {"memory": "32M", "cpus": 0.25}, "timeout": 4}
    first, _ = launch(team.alice, spec, spec)
    wishes = {"priority": 1}, {"memory": "65M"}, {"cpus": 0.8}
    allowed = {"memory": "64M", "cpus": 0.75, "timeout": "none"}
    calls = [("update", {"ref": first["id"], "changes": each}) for each in (*wishes, allowed)]
    *refusals, updated = ask(team, team.alice, *calls)
    for (key,), refusal in zip(wishes, refusals, strict=True):
        assert f"alice's quota ({key} = " in refusal
    assert updated["spec"]["resources"] == {"cpus": 0.75, "memory": 64 << 20}
    root.until(first, "terminated", "alice's quota (longest_run = 5 s)")
