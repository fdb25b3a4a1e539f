"""Root's and users' own agents with default lease directories, in a private mount namespace."""

import json
import shutil

import pytest

from tests.gpu.test_containers import job
from tests.support.driver import make_driver
from tests.support.registry import require
from tests.support.site import COMMAND
from tests.support.team import Team

pytestmark = pytest.mark.needs_root("it makes accounts")


class Agent:
    """One state directory, used through the command line."""

    def __init__(self, team, cli):
        self._team, self.cli = team, cli

    def say(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def launch(self, *script, **fields):
        id = self.say("launch", "-d", self._team.spec_file(job(*script, **fields)))
        return self.inspect(id)

    def inspect(self, id):
        return json.loads(self.say("inspect", id))

    def listed(self, field):
        return [gpu[field] for gpu in json.loads(self.say("gpus", "--json"))]

    def outcome(self, status):
        """The exit code and the GPUs, once it has ended."""
        code = self.cli("wait", status["id"]).returncode
        return code, self.inspect(status["id"])["gpus"]


@pytest.fixture
def team(tmp_path):
    require("nsenter", "setpriv", "newuidmap")
    team = Team(tmp_path)
    del team.settings["lease_dir"]
    yield team
    assert team.close() == [], "the test left these behind"


@pytest.fixture
def driver(team):
    driver = make_driver(team.path / "driver", gpus=2)
    team.settings["nvidia_driver_root"] = str(driver.root)
    return driver


@pytest.fixture
def root(team, driver):
    return Agent(team, team.cli)


@pytest.fixture
def user(team, driver):
    agents = []

    def start(person, name="state"):
        env = {key: text for key, text in person.env.items() if key != "ASYNCCONTAINER_SOCKET"}
        env["ASYNCCONTAINER_STATE_DIR"] = str(person.path / name)
        env["ASYNCCONTAINER_NVIDIA_DRIVER_ROOT"] = str(driver.root)
        agents.append(Agent(team, lambda *words: person.run(*COMMAND, *words, env=env)))
        return agents[-1]

    yield start
    for agent in agents:
        if ids := agent.cli("ps", "-a", "-q").stdout.split():
            agent.cli("rm", "-f", *ids)
        agent.cli("agent", "stop")


def clean(team, *directories):
    for directory in directories:
        for path in team.namespace.outside(directory).glob("asynccontainer*"):
            shutil.rmtree(path)


def test_root_waits_for_a_user_and_is_told_whom(team, driver, root, user):
    alice = user(team.alice)
    holder = alice.launch(gpus=2, user="1000")
    alice.say("agent", "stop")
    clean(team, "/tmp")
    waiter = root.launch("exit 3")
    assert waiter["message"] == "waiting for 1 GPU: GPUs 0, 1 are held by an engine of alice"
    assert root.listed("containers") == [[holder["id"]]] * 2
    assert root.say("gpus").count(f"{holder['id']} of alice") == 2
    alice.say("rm", "-f", holder["id"])
    assert root.outcome(waiter) == (3, driver.uuids[:1])


def test_a_user_waits_for_root_whose_agent_is_stopped(team, driver, root, user):
    holder = root.launch(gpus=2)
    root.say("agent", "stop")
    clean(team, "/run", "/run/lock")
    alice = user(team.alice)
    waiter = alice.launch("exit 3")
    assert "held by an engine of root" in waiter["message"]
    root.say("rm", "-f", holder["id"])
    assert alice.outcome(waiter) == (3, driver.uuids[:1])


def test_root_may_disregard_users_and_still_prefers_a_free_gpu(team, driver, root, user):
    team.settings["nvidia_user_leases"] = "ignore"
    holder = user(team.alice).launch()
    first, second = root.launch(), root.launch()
    assert first["gpus"] + second["gpus"] == driver.uuids[::-1]
    assert set(root.listed("containers")[0]) == {holder["id"], second["id"]}


def test_roots_drain_binds_a_user_until_root_resumes(team, driver, root, user):
    alice = user(team.alice)
    alice.say("gpus")
    root.say("gpus", "drain", "0")
    root.say("agent", "stop")
    clean(team, "/run", "/run/lock")
    assert alice.outcome(alice.launch("true", gpus="all")) == (0, driver.uuids[1:])
    waiter = alice.launch("exit 3", gpus=2)
    assert "GPU 0 is drained by root" in waiter["message"]
    assert "ask root to resume it" in alice.cli("gpus", "resume", "0").stderr
    root.say("gpus", "resume", "0")
    assert alice.outcome(waiter) == (3, driver.uuids)


def test_a_fault_that_root_saw_binds_a_user(team, driver, root, user):
    holder = root.launch()
    driver.watchers(0)
    driver.xid(0, 79)
    root.cli("wait", holder["id"])
    alice = user(team.alice)
    assert alice.listed("healthy") == [False, True]
    assert alice.launch()["gpus"] == driver.uuids[1:]


def test_a_users_drain_binds_only_that_users_engines(team, root, user):
    first, second = user(team.alice), user(team.alice, "other")
    first.say("gpus", "drain", "0")
    first.say("agent", "stop")
    assert second.listed("drained") == [True, False]
    assert root.listed("drained") == user(team.bob).listed("drained") == [False, False]
    second.say("gpus", "resume", "0")
    assert first.listed("drained") == [False, False]
