from tests.isolators.network.traffic import UDP, arrives, ask, is_shut
from tests.isolators.network.world import FAR, HOST, LINK_LOCAL, OUTSIDE

# Lets a machine send packets for 127.0.0.1 down its cable.
LOOPBACK_BY_WAY_OF = (
    "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet; ip address flush dev lo scope host;"
    "ip route add 127.0.0.1 via {}"
)


def test_containers_reach_each_other_only_if_allowed(host_site):
    apart = host_site.guest()
    one, other = (host_site.guest(allow=["containers"]) for _ in range(2))
    assert arrives(one, other, other.address)
    assert not arrives(apart, one, one.address)
    # Nor by a frame that goes straight to the other's link.
    apart.run(
        f"ip route add {one.address} dev eth0;"
        f"ip neighbour add {one.address} lladdr {one.link['address']} dev eth0"
    )
    assert not arrives(apart, one, one.address)


def test_the_host_and_link_local_addresses_are_reached_only_if_allowed(world, host_site, servers):
    servers.start(world.host, 80)
    servers.start(world.outside, 80)
    servers.start(world.host, 81, address="127.0.0.1")
    to_host, to_link = host_site.guest(allow=["host"]), host_site.guest(allow=["link-local"])
    apart = host_site.guest()
    assert ask(to_link, LINK_LOCAL, 80) == ask(apart, FAR, 80) == HOST
    for address in (HOST, apart.gateway):
        assert ask(to_host, address, 80) == to_host.address
        assert not arrives(apart, world.host, address)
    assert is_shut(to_link, HOST, 80)
    assert is_shut(to_host, LINK_LOCAL, 80)
    assert is_shut(apart, LINK_LOCAL, 80)
    # The host has no IPv6 address that a container could try.
    assert world.host.run("ip -6 address show type bridge") == ""
    to_host.run(LOOPBACK_BY_WAY_OF.format(to_host.gateway))
    assert is_shut(to_host, "127.0.0.1", 81)


def test_a_container_cannot_use_the_address_of_another(world, host_site, servers):
    owner, forger = host_site.guest(allow=["host"], ports=["80"]), host_site.guest(allow=["host"])
    servers.start(owner, 80, answer=lambda _: b"owner")
    servers.start(forger, 80, answer=lambda _: b"forger")
    assert ask(world.host, "127.0.0.1", owner.ports[0]) == "owner"
    link = forger.link["ifname"]
    forger.run(f"ip address add {owner.address} dev {link}")
    for receiver, address in [(world.host, HOST), (world.outside, FAR)]:
        assert arrives(forger, receiver, address, source=forger.address)
        assert not arrives(forger, receiver, address, source=owner.address)
    forger.run(f"ip link set {link} address {owner.link['address']}")
    assert not arrives(forger, world.host, HOST, source=owner.address)
    assert ask(world.host, "127.0.0.1", owner.ports[0]) == "owner"


def test_the_outside_gets_only_to_published_ports_and_not_past_the_host(world, host_site, servers):
    neighbour = world.machine()
    world.join("office", "192.0.2.1", neighbour, "192.0.2.2")
    neighbour.run("ip route add default via 192.0.2.1")
    world.outside.run(f"ip route add default via {HOST}")
    guest = host_site.guest(ports=["0.0.0.0:8000:80", "8001:81/udp"])
    servers.start(guest, 80)
    servers.start(guest, 81, UDP)
    assert ask(world.outside, HOST, 8000) == OUTSIDE
    assert ask(neighbour, "192.0.2.1", 8000) == "192.0.2.2"
    assert not arrives(world.outside, guest, guest.address)
    assert is_shut(world.outside, guest.address, 81, UDP)

    assert arrives(guest, neighbour, "192.0.2.2")
    assert not arrives(world.outside, neighbour, "192.0.2.2")
    assert not arrives(neighbour, world.outside, FAR)

    assert ask(world.host, "127.0.0.1", 8001, UDP)
    world.outside.run(LOOPBACK_BY_WAY_OF.format(HOST))
    assert is_shut(world.outside, "127.0.0.1", 8001, UDP)


def test_a_host_that_was_a_router_stays_one(world, host_site):
    neighbour = world.machine()
    world.join("office", "192.0.2.1", neighbour, "192.0.2.2")
    world.outside.run(f"ip route add default via {HOST}")
    world.host.run("echo 1 > /proc/sys/net/ipv4/ip_forward")
    guest = host_site.guest()
    assert arrives(world.outside, neighbour, "192.0.2.2")
    host_site.ok("rm", "-f", guest.id)
    host_site.ok("agent", "stop")
    assert arrives(world.outside, neighbour, "192.0.2.2")
