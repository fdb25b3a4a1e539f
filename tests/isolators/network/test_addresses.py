"""A container keeps its address from its first start until its removal."""

from ipaddress import IPv4Network

from asynccontainer.isolators.network import subnets
from tests.isolators.network.traffic import ask
from tests.support.agents import kill_agent
from tests.support.site import sh

SLEEPERS = sh("exec sleep 600", network="bridge", name="five", array=5, stop_grace=0)


def started(site, guest):
    site.ok("start", guest.id)
    return site.once_running(guest.id)


def test_an_address_outlasts_restarts_stops_the_agent_and_the_bridge(world, host_site, servers):
    agent = host_site.start_agent()
    first, second = host_site.guest(), host_site.guest(stop_grace=0)
    host_site.ok("restart", second.id)
    assert host_site.once_running(second.id).address == second.address

    host_site.ok("stop", "-t", "0", first.id, second.id)
    kill_agent(host_site, agent)
    host_site.start_agent()
    assert host_site.status(first.id)["address"] is None
    assert world.host.run("ip link show type bridge") == ""
    assert host_site.guest().address not in (first.address, second.address)
    again = started(host_site, second)
    servers.start(again, 80)
    assert again.address == second.address
    assert ask(world.host, second.address, 80)


def test_a_stopped_ones_address_is_reclaimed_only_when_no_other_is_free(host_site):
    host_site.settings["bridge_subnet"] = "10.77.0.0/29"
    agent = host_site.start_agent()
    host_site.ok("launch", "-d", host_site.spec_file(SLEEPERS))
    guests = [host_site.once_running(f"five-{index}") for index in range(5)]
    removed, recent, oldest = guests[:3]
    for guest in (oldest, recent):
        host_site.ok("stop", guest.id)
    host_site.ok("rm", "-f", removed.id)
    assert host_site.guest().address == removed.address
    taker = host_site.guest(stop_grace=0)
    assert taker.address == oldest.address

    # Two records now name one address, and the next agent must know whose it is.
    host_site.ok("stop", taker.id)
    kill_agent(host_site, agent)
    host_site.start_agent()
    assert started(host_site, oldest).address == recent.address
    assert started(host_site, taker).address == taker.address


def test_a_rebuilt_bridge_takes_the_subnet_of_the_stopped_containers_if_it_is_free():
    second = IPv4Network("10.213.4.0/22")
    assert subnets.choose(None, [], "10.213.4.9") == second
    assert subnets.choose(None, [second], "10.213.4.9") == subnets.FIRST_CHOICE
