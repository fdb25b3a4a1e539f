"""A command with many ids acts on them as one."""

import json

import pytest

from asynccontainer.client.blocking import Client
from asynccontainer.settings import sources
from tests.support.driver import make_driver


@pytest.mark.parametrize("command", [["rm", "-f"], ["kill"], ["stop"], ["kill", "-s", "TERM"]])
def test_cancelling_a_sweep_starts_none_of_its_queue(site, gate, command):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver", gpus=2).root)
    client = Client(sources.gather(site.settings))
    raw = json.dumps(gate.spec("exec sleep 600", resources={"gpus": 1})).encode()
    ids, states = [], []
    for _ in range(20):
        ids.append(client.submit(raw, "/", "spec", name=None, lifetime="kept")["id"])
        states.append(client.call("launched", ref=ids[-1])["state"])
    assert states == ["running"] * 2 + ["queued"] * 18
    before = client.call("last_event")
    done = site.cli(*command, *ids)
    assert (done.returncode, done.stderr) == (0, "")
    for status in client.call("containers"):
        client.call("wait", ref=status["id"])
    assert {event["state"] for event in client.events(before, follow=False)} == {
        "destroying",
        "terminated",
    }


def test_an_unknown_id_among_many_is_named_and_the_others_are_ended(site):
    id = site.cli("launch", "-d", site.spec_file({"command": ["sleep", "600"]})).stdout.strip()
    done = site.cli("rm", "-f", "nobody", id)
    assert (done.returncode, "'nobody'" in done.stderr) == (0, True)
    assert site.cli("ps", "-aq").stdout == ""


def test_prune_can_keep_what_is_recent_and_can_only_list(site):
    assert site.cli("launch", site.spec_file({"command": ["true"]})).returncode == 0
    listed = site.cli("ps", "-aq").stdout
    assert site.cli("prune", "--older-than", "1h").stdout == ""
    assert site.cli("prune", "--dry-run").stdout == listed == site.cli("ps", "-aq").stdout
    assert "takes a duration" in site.cli("prune", "--older-than", "soon").stderr
    assert site.cli("prune", "--older-than", "0s", "-f").stdout == listed
    assert site.cli("ps", "-aq").stdout == ""
