import os

from tests.isolators.network.traffic import ask
from tests.isolators.network.world import FAR, HOST, Network


def test_the_site_lives_in_a_host_that_reaches_only_the_outside(world, host_site, servers):
    agent = host_site.start_agent()
    assert os.readlink(f"/proc/{agent.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    assert sorted(Network(agent.pid).links()) == ["lo", "uplink"]
    assert sorted(world.outside.links()) == ["lo", "wire"]
    servers.start(world.outside, 80)
    assert ask(world.host, FAR, 80) == HOST
    done = host_site.launch("cat /etc/resolv.conf", network="host")
    assert done.stdout == f"nameserver {FAR}\n"
