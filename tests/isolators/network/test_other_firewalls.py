import os
import socket

import pytest

from tests.isolators.network.traffic import PATIENCE, arrives, ask, is_shut
from tests.isolators.network.world import FAR, HOST

NETLINK_NETFILTER, NFTABLES_GROUP = 12, 1 << 6
FLUSHES = {
    "ruleset": "nft flush ruleset",
    "own rules": "nft flush $(nft list tables | grep 'ip asynccontainer-')",
    "shared rules": "nft flush table ip asynccontainer",
    "saved copy": "(echo flush ruleset; nft --terse list ruleset) | nft -f -",
}


def rules_of(world):
    return sorted(world.host.run("nft list ruleset").splitlines())


def flush_and_await_repair(world, command):
    before = rules_of(world)
    with world.host.socket(socket.SOCK_RAW, socket.AF_NETLINK, NETLINK_NETFILTER) as news:
        news.bind((0, NFTABLES_GROUP))
        news.settimeout(PATIENCE)
        world.host.run(command)
        while rules_of(world) != before:
            news.recv(65536)


def test_a_running_agent_puts_back_rules_that_were_flushed(world, host_site, servers):
    guest = host_site.guest(ports=["8000:80"])
    servers.start(guest, 80)
    for name, command in FLUSHES.items():
        flush_and_await_repair(world, command)
        assert ask(world.host, "127.0.0.1", 8000), name


def test_a_repair_whose_nft_is_killed_is_attempted_again(world, host_site):
    host_site.shadow("nft", 'if [ "$1" = -f ] && rmdir "$0.armed"; then kill -KILL $$; fi')
    host_site.guest(ports=["8000:80"])
    armed = host_site.path / "bin" / "nft.armed"
    armed.mkdir()
    flush_and_await_repair(world, "nft flush ruleset")
    assert not armed.exists()


def test_the_way_out_follows_a_new_uplink_and_changes_of_ip_forward(world, host_site, servers):
    guest, tunnel = host_site.guest(), world.machine()
    world.join("vpn", "192.0.2.1", tunnel, "192.0.2.2")
    tunnel.run(f"ip address add {FAR} dev lo")
    servers.start(tunnel, 80)
    world.host.run("ip route add 128.0.0.0/1 via 192.0.2.2")
    host_site.until(guest.id, lambda _: not is_shut(guest, FAR, 80))

    world.outside.run(f"ip route add default via {HOST}")
    assert not arrives(world.outside, tunnel, "192.0.2.2")
    world.host.run("echo 1 > /proc/sys/net/ipv4/ip_forward")
    host_site.until(guest.id, lambda _: arrives(world.outside, tunnel, "192.0.2.2"))
    world.host.run("echo 0 > /proc/sys/net/ipv4/ip_forward")
    host_site.until(guest.id, lambda _: not is_shut(guest, FAR, 80))
    assert not arrives(world.outside, tunnel, "192.0.2.2")


@pytest.mark.skipif(not os.path.exists("/proc/sys/net/bridge"), reason="needs br_netfilter")
def test_a_port_serves_its_own_container_under_br_netfilter(world, host_site, servers):
    world.host.run("echo 1 > /proc/sys/net/bridge/bridge-nf-call-iptables")
    guest, other = host_site.guest(ports=["0.0.0.0:8000:80"], allow=["host"]), host_site.guest()
    servers.start(guest, 80)
    assert ask(guest, HOST, 8000) == guest.gateway
    assert is_shut(other, HOST, 8000)
