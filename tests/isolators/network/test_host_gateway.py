"""The host by name, and an image's exposed ports."""

import json
import re

import pytest

from asynccontainer.errors import Error
from asynccontainer.spec.network import Port, with_exposed
from tests.isolators.network.traffic import UDP, ask, is_shut
from tests.isolators.network.world import Guest
from tests.support.images import busybox_image

NAMED = {"hosts": {"host.docker.internal": "host-gateway"}}


def test_the_hosts_name_leads_to_its_servers_and_to_published_ports(world, host_site, servers):
    server = host_site.guest(ports=["8000:80", "8000:80/udp"])
    client, unnamed = host_site.guest(**NAMED), host_site.guest(allow=["host"])
    servers.start(server, 80)
    servers.start(server, 80, UDP)
    servers.start(world.host, 9000)
    servers.start(world.host, 9001, address="127.0.0.1")
    gateway = client.gateway
    assert f"{gateway}\thost.docker.internal" in host_site.ok(
        "exec", client.id, "cat", "/etc/hosts"
    )
    assert ask(client, gateway, 9000) == client.address
    assert ask(client, gateway, 8000)
    assert ask(client, gateway, 8000, UDP)
    assert is_shut(client, gateway, 9001)
    assert is_shut(unnamed, gateway, 8000)
    host_site.ok("rm", "-f", server.id)
    assert not re.search(r"\b8000\b", world.traces()["rules"])


def test_publish_all_takes_the_images_ports_and_the_exposed_ones(world, host_site, servers):
    exposed = {"80/tcp": {}, "53/udp": {}, "81": {}}
    image = busybox_image(host_site.path / "layout", ExposedPorts=exposed).reference
    flags = ["-dqP", "-p", "8081:81", "--expose", "90-91", "--expose", "81"]
    done = host_site.cli("run", *flags, image, "sleep", "600")
    assert (done.returncode, done.stderr) == (0, "")
    guest = Guest(json.loads(host_site.ok("inspect", done.stdout.strip())))
    ports = {(each["container"], each["protocol"]): each["host"] for each in guest.status["ports"]}
    assert list(ports) == [(81, "tcp"), (90, "tcp"), (91, "tcp"), (53, "udp"), (80, "tcp")]
    servers.start(guest, 80)
    assert ask(world.host, "127.0.0.1", ports[80, "tcp"])


@pytest.mark.parametrize("exposed", ["0", "70000", "2-1", "80/sctp", "http", "1-65535"])
def test_an_exposed_port_that_cannot_be_published_is_an_error(exposed):
    with pytest.raises(Error, match="Name each port"):
        with_exposed((Port(container=80),), [exposed])
