import os
from contextlib import ExitStack

import pytest

from tests.isolators.network.traffic import TCP, UDP, ask, dial, is_shut, talk
from tests.isolators.network.world import HOST, OUTSIDE
from tests.support.agents import kill_agent


def test_a_port_is_open_where_it_was_published_and_nowhere_else(world, host_site, servers):
    forms = ["8001:80", "80", "0.0.0.0:8002:80", f"{HOST}:8003:80"]
    guest = host_site.guest(ports=[*forms, *(f"{form}/udp" for form in forms)])
    for kind, picked in [(TCP, guest.ports[1]), (UDP, guest.ports[5])]:
        servers.start(guest, 80, kind)
        for port in (8001, picked, 8002):
            assert ask(world.host, "127.0.0.1", port, kind)
        for port in (8002, 8003):
            assert ask(world.host, HOST, port, kind)
            assert ask(world.outside, HOST, port, kind) == OUTSIDE
        assert is_shut(world.outside, HOST, 8001, kind)
        assert is_shut(world.host, "127.0.0.1", 8003, kind)
    # The same port of another machine is not ours.
    assert is_shut(world.host, OUTSIDE, 8002)


def test_the_holder_of_a_taken_port_is_named(world, host_site, servers):
    guest = host_site.guest(name="notebook", ports=["8888:80"])
    servers.start(guest, 80)
    refusal = host_site.refusal(ports=["0.0.0.0:8888:80"], queue_timeout=0)
    assert "8888" in refusal
    assert "notebook" in refusal
    assert ask(world.host, "127.0.0.1", 8888)
    with world.host.socket() as late, pytest.raises(OSError, match="in use"):
        late.bind(("127.0.0.1", 8888))

    servers.start(world.host, 9999)
    refusal = host_site.refusal(ports=["9999:80"])
    assert "9999" in refusal
    assert str(os.getpid()) in refusal
    assert "192.0.2.99" in host_site.refusal(ports=["192.0.2.99:7777:80"])


def test_a_port_passes_to_the_next_container_in_the_midst_of_a_flow(world, host_site, servers):
    host_site.guest()  # Keeps the bridge up.
    first = host_site.guest(ports=["0.0.0.0:8000:80/udp"])
    servers.start(first, 80, UDP, answer=lambda _: b"first")
    with dial(world.outside, HOST, 8000, UDP) as client:
        assert talk(client) == "first"
        host_site.ok("rm", "-f", first.id)
        second = host_site.guest(ports=["0.0.0.0:8000:81/udp"])
        servers.start(second, 81, UDP, answer=lambda _: b"second")
        assert talk(client) == "second"


def test_connections_work_while_the_agent_is_dead_and_after(world, host_site, servers):
    agent = host_site.start_agent()
    guest = host_site.guest(ports=["0.0.0.0::80"])
    [port] = guest.ports
    servers.start(guest, 80)
    servers.start(world.outside, 80)
    ways = [(world.host, "127.0.0.1", port), (world.outside, HOST, port), (guest, OUTSIDE, 80)]
    with ExitStack() as stack:
        clients = [stack.enter_context(dial(*way)) for way in ways]

        def all_work():
            return all(map(talk, clients)) and all(ask(*way) for way in ways)

        assert all_work()
        kill_agent(host_site, agent)
        assert all_work()
        status = host_site.status(guest.id)
        assert (status["address"], status["ports"]) == (guest.address, guest.status["ports"])
        assert all_work()
        host_site.ok("agent", "stop")
        assert all_work()


def test_the_host_reaches_a_port_on_its_uplinks_address_first_thing(world, host_site, servers):
    servers.start(host_site.guest(ports=[f"{HOST}:8080:80"]), 80)
    assert ask(world.host, HOST, 8080)
