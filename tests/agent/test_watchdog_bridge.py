"""A bridged container is pending work, since only an agent restores its firewall rules."""

import psutil

from tests.agent.test_watchdog import until
from tests.isolators.network.conftest import host_site, servers, world  # noqa: F401
from tests.isolators.network.traffic import ask
from tests.support.agents import agent_pid, kill


def test_rules_that_are_flushed_after_a_crash_come_back(world, host_site, servers):  # noqa: F811
    servers.start(host_site.guest(ports=["8000:80"]), 80)

    def tables():
        return sorted(world.host.run("nft list tables").splitlines())

    before = tables()
    kill(psutil.Process(agent_pid(host_site)))
    world.host.run("nft flush ruleset")
    until(lambda: tables() == before)
    assert ask(world.host, "127.0.0.1", 8000)
