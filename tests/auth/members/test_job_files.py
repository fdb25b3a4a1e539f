"""A member's Marathon apps."""

import json

import pytest

SUBMIT = """
import sys
from asynccontainer.client.blocking import Client
from asynccontainer.errors import SpecError
from asynccontainer.settings import sources

try:
    Client(sources.gather({})).submit(sys.argv[1].encode(), "/", "app", name=None, lifetime="kept")
except SpecError as error:
    print(error)
"""


@pytest.mark.needs_cgroup("cpu", "memory", "pids")
def test_an_app_has_the_members_rights(team):
    team.serve()
    app = {"id": "a", "cmd": "echo $MARATHON_APP_ID"}
    done = team.alice.cli("launch", "-", input=json.dumps(app | {"instances": 2}))
    assert (done.returncode, done.stdout) == (0, "/a\n/a\n"), done.stderr

    (closed := team.path / "closed").mkdir(mode=0o700)
    (closed / "inner").mkdir()
    volume = {"hostPath": str(closed / "inner"), "containerPath": "/in", "mode": "RO"}
    app["container"] = {"type": "MESOS", "volumes": [volume]}
    # The command line converts by itself, so this goes straight to the agent.
    done = team.alice.python(SUBMIT, json.dumps(app))
    assert "hostPath: cannot use" in done.stdout, done.stderr
