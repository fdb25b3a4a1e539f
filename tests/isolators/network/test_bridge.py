from ipaddress import ip_address, ip_network

from tests.isolators.network.traffic import UDP, arrives, ask
from tests.isolators.network.world import FAR, HOST


def test_a_container_reaches_the_outside_as_the_host_and_leaves_nothing(world, host_site, servers):
    world.host.run("ip link set uplink mtu 1380")
    before = world.traces()
    servers.start(world.outside, 80)
    servers.start(world.outside, 80, UDP, FAR)
    guest = host_site.guest(ports=["80"])
    assert f" {guest.address}/" in guest.run("ip -4 address")
    assert guest.link["mtu"] == 1380
    assert ask(guest, FAR, 80) == ask(guest, FAR, 80, UDP) == HOST
    host_site.ok("rm", "-f", guest.id)
    host_site.ok("agent", "stop")
    assert world.traces() == before


def test_the_subnet_avoids_the_routes_of_the_host_and_other_engines(world, host_site, servers):
    first = host_site.guest()
    usual = ip_network(world.host.run(f"ip route show scope link match {first.address}").split()[0])
    host_site.ok("rm", "-f", first.id)
    host_site.ok("agent", "stop")
    world.host.run(f"ip route add {usual} dev uplink")
    other_site = host_site.sibling()
    one, other = host_site.guest(ports=["80"]), other_site.guest(ports=["80"])
    assert ip_address(one.address) not in usual
    assert ip_address(other.address) not in usual
    assert one.gateway != other.gateway
    assert not arrives(one, other, other.address)
    assert str(other.ports[0]) in host_site.refusal(ports=[f"{other.ports[0]}:80"])

    servers.start(world.outside, 80)
    servers.start(other, 80)
    assert ask(one, FAR, 80) == ask(other, FAR, 80) == HOST
    host_site.ok("rm", "-f", one.id)
    host_site.ok("agent", "stop")
    assert ask(other, FAR, 80) == HOST
    assert ask(world.host, "127.0.0.1", other.ports[0])
    other_site.ok("rm", "-f", other.id)
    other_site.ok("agent", "stop")
    assert world.host.run("cat /proc/sys/net/ipv4/conf/uplink/forwarding") == "0\n"


def test_a_request_waits_for_an_address_of_a_full_subnet(host_site):
    host_site.settings["bridge_subnet"] = "10.77.0.0/30"
    guest = host_site.guest()
    assert guest.address == "10.77.0.2"
    waiting = host_site.queued()
    assert "--bridge-subnet 10.77.0.0/30" in waiting["message"]
    assert host_site.launch("true", "--rm", network="none").returncode == 0
    host_site.ok("rm", "-f", guest.id)
    assert host_site.once_running(waiting["id"]).address == "10.77.0.2"


def test_a_subnet_that_the_host_uses_is_refused_at_once(host_site):
    host_site.settings["bridge_subnet"] = "198.51.0.0/16"
    assert "overlaps the host's route" in host_site.refusal()
    assert host_site.ok("ps", "-a", "-q") == ""
