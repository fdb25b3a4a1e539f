import json

from tests.isolators.network.traffic import ask
from tests.support.agents import kill_agent
from tests.support.site import sh

SAME = {"container": 0, "env": ["PORT1", "PORTS"]}


def variables(site, id):
    return site.cli("exec", id, "sh", "-c", "echo $PORT1 $PORTS").stdout.split()


def test_on_the_bridge(world, host_site, servers):
    guest = host_site.guest(name="web", ports=[{"container": 80, "env": ["PORTS"]}, SAME])
    first, second = guest.ports
    assert variables(host_site, "web") == [str(second), f"{first},{second}"]
    servers.start(guest, second)
    assert ask(world.host, "127.0.0.1", second)


def test_on_the_hosts_network_no_port_is_given_twice(host_site):
    def launch(name, port):
        spec = sh("sleep 600", name=name, network="host", ports=[port])
        return host_site.cli("launch", "-d", "-", input=json.dumps(spec))

    agent = host_site.start_agent()
    assert launch("first", SAME).returncode == 0
    port, _ = variables(host_site, "first")
    kill_agent(host_site, agent)
    assert "the container first has" in launch("second", SAME | {"host": port}).stderr
    host_site.cli("stop", "first")
    host_site.once_running("second")
    assert variables(host_site, "second") == [port, port]
