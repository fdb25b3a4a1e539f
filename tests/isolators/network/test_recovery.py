import os
import re
import signal
import socket
from functools import partial

import pytest

from tests.isolators.network.traffic import ask
from tests.isolators.network.world import FAR, HOST
from tests.support.agents import kill_agent
from tests.support.gate import Watched
from tests.support.site import sh

# Protocol and multicast groups: the kernel's news of links, of addresses, and of nftables.
NEWS = {"link": (0, 0x1), "address": (0, 0x10), "rule": (12, 1 << 6)}


def kill_at_news(site, agent, news, start):
    """Kill the agent as soon as the command from `start` has made it change such a thing."""
    protocol, groups = NEWS[news]
    with site.host.socket(socket.SOCK_RAW, socket.AF_NETLINK, protocol) as listener:
        listener.bind((0, groups))
        listener.settimeout(30)
        command = start()
        listener.recv(1)
        # The command goes first, or it would start another agent.
        command.kill()
        kill_agent(site, agent)


def empty(site):
    if ids := site.ok("ps", "-a", "-q").split():
        site.ok("rm", "-f", *ids)
    site.ok("agent", "stop")


@pytest.mark.parametrize("news", NEWS)
def test_a_kill_while_the_bridge_is_built_leaves_nothing(world, host_site, news):
    before = world.traces()
    spec = host_site.spec_file(sh("exec sleep 600", network="bridge", ports=["8000:80"]))
    kill_at_news(
        host_site, host_site.start_agent(), news, lambda: host_site.popen("launch", "-d", spec)
    )
    empty(host_site)
    assert world.traces() == before


def test_kills_in_a_launch_and_a_removal_spare_the_others(world, host_site, servers):
    agent = host_site.start_agent()
    kept, doomed = host_site.guest(ports=["8000:80"]), host_site.guest(ports=["8001:80"])
    servers.start(kept, 80)
    servers.start(world.outside, 80)
    spec = host_site.spec_file(sh("exec sleep 600", network="bridge", ports=["8002:80"]))
    for news, command in [("link", ["launch", "-d", spec]), ("rule", ["rm", "-f", doomed.id])]:
        kill_at_news(host_site, agent, news, partial(host_site.popen, *command))
        agent = host_site.start_agent()
        assert ask(world.host, "127.0.0.1", 8000)
        assert ask(kept, FAR, 80) == HOST
    if others := set(host_site.ok("ps", "-a", "-q").split()) - {kept.id, kept.id[:12]}:
        host_site.ok("rm", "-f", *others)
    traces = world.traces()
    assert len(traces["links"]) == len(["lo", "uplink", "the bridge", "its one port"])
    assert not re.search(r"\b800[12]\b", traces["rules"])
    assert host_site.status(kept.id)["address"] == kept.address


def test_what_a_container_held_goes_though_it_ended_unseen(world, host_site):
    world.host.run("nft add table inet theirs; ip link add theirs type bridge")
    before = world.traces()
    agent = host_site.start_agent()
    guest = host_site.guest(ports=["8000:80"])
    # A socket keeps the container's namespace, and so its link, from going by itself.
    with guest.socket():
        kill_agent(host_site, agent)
        process = Watched(guest.pid)
        os.kill(guest.pid, signal.SIGKILL)
        process.wait()
        host_site.cli("wait", guest.id)
        assert not re.search(r"\b8000\b", world.traces()["rules"])
        assert world.host.run("ip -brief link show type veth").count("\n") == 1
        empty(host_site)
        assert world.traces() == before
    world.host.run("nft delete table inet theirs; ip link delete theirs")


def test_a_new_agent_puts_back_rules_that_were_flushed(world, host_site, servers):
    guest = host_site.guest(ports=["8000:80"])
    servers.start(guest, 80)
    host_site.ok("agent", "stop")
    world.host.run("nft flush ruleset")
    host_site.start_agent()
    assert ask(world.host, "127.0.0.1", 8000)


def test_flushed_rules_come_back_with_no_command_after_the_agent_is_killed(
    world, host_site, servers
):
    agent = host_site.start_agent()
    servers.start(host_site.guest(ports=["8000:80"]), 80)
    agent.send_signal(signal.SIGSTOP)
    world.host.run("nft flush ruleset")
    protocol, groups = NEWS["rule"]
    with world.host.socket(socket.SOCK_RAW, socket.AF_NETLINK, protocol) as news:
        news.bind((0, groups))
        news.settimeout(30)
        agent.kill()
        news.recv(1)
    assert ask(world.host, "127.0.0.1", 8000)


def test_a_launch_fixes_the_bridge_after_ip_forward_was_turned_off(world, host_site, servers):
    servers.start(world.outside, 80)
    world.host.run("echo 1 > /proc/sys/net/ipv4/ip_forward")
    earlier = host_site.guest()
    world.host.run("echo 0 > /proc/sys/net/ipv4/ip_forward")
    assert ask(host_site.guest(), FAR, 80) == ask(earlier, FAR, 80) == HOST
