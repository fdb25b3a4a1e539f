"""How a container's end is told when no engine saw it."""

import json

import pytest

from tests.isolators.cgroups.inspection import touch
from tests.support.agents import kill_agent
from tests.support.gate import Watched
from tests.support.site import init_of


@pytest.mark.needs_cgroup("memory")
def test_a_memory_kill_is_told_even_if_the_command_then_succeeds(site, gate):
    agent = site.start_agent()
    spec = gate.spec(f"hold a; {touch(256)}; exit 0", "a", resources={"memory": "32M"})
    started = json.loads(site.cli("launch", "-d", "--json", site.spec_file(spec)).stdout)
    supervisor = Watched(init_of(started).ppid())
    kill_agent(site, agent)
    gate.open("a")
    supervisor.wait()
    done = site.cli("wait", "--json", started["id"])
    assert (done.returncode, json.loads(done.stdout)["reason"]) == (137, "oom")
    assert "32 MiB" in done.stderr
