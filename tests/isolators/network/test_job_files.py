"""A Marathon app on the bridge."""

import json

import pytest


@pytest.mark.needs_cgroup("cpu", "memory", "pids")
def test_each_instance_is_told_the_ports_that_it_was_given(host_site):
    app = {
        "id": "/web",
        "cmd": "sleep 1000",
        "instances": 2,
        "networks": [{"mode": "container/bridge"}],
        "container": {"type": "MESOS", "portMappings": [{"containerPort": 80, "name": "http"}, {}]},
    }
    ids = host_site.ok("launch", "-d", host_site.spec_file(app)).split()
    taken = set()
    for id in ids:
        first, second = json.loads(host_site.ok("inspect", id))["ports"]
        assert (first["container"], second["container"]) == (80, second["host"])
        told = host_site.ok("exec", id, "sh", "-c", "echo $PORTS $PORT_HTTP $PORT1").split()
        assert told == [
            f"{first['host']},{second['host']}",
            f"{first['host']}",
            f"{second['host']}",
        ]
        taken |= {first["host"], second["host"]}
    assert len(taken) == 4
