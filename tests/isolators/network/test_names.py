from ipaddress import ip_address, ip_network

import pytest

from tests.isolators.network.world import FAR, OUTSIDE

LOOK_UP = "look_up() { getent ahostsv4 $1 | { read address _; echo $address; }; }; "


@pytest.mark.parametrize("resolver", [FAR, "127.0.0.53"])
def test_names_resolve_as_on_the_host(world, host_site, servers, resolver):
    world.resolv_conf.write_text(f"nameserver {resolver}\noptions timeout:2 attempts:1\n")
    host_site.settings["bridge_subnet"] = "10.77.0.0/24"
    place = world.outside if resolver == FAR else world.host
    servers.start_resolver(place, resolver, "203.0.113.50")
    script = "look_up data.test; look_up store; look_up trainer; cat /etc/hostname"
    done = host_site.launch(
        LOOK_UP + script, "--rm", hostname="trainer", hosts={"store": "203.0.113.51"}
    )
    data, store, own, name = done.stdout.splitlines()
    assert (data, store, name) == ("203.0.113.50", "203.0.113.51", "trainer")
    assert ip_address(own) in ip_network("10.77.0.0/24")


def test_behind_systemd_resolved_its_own_name_servers_are_asked(world, host_site, servers):
    world.resolv_conf.write_text("nameserver 127.0.0.53\noptions timeout:2 attempts:1\n")
    world.host.run(f"echo nameserver {FAR} > /run/systemd/resolve/resolv.conf")
    servers.start_resolver(world.outside, FAR, "203.0.113.50")
    assert host_site.launch(LOOK_UP + "look_up data.test", "--rm").stdout == "203.0.113.50\n"


def test_a_spec_names_its_own_name_server(world, host_site, servers):
    servers.start_resolver(world.outside, FAR, "203.0.113.50")
    servers.start_resolver(world.outside, OUTSIDE, "203.0.113.60")
    done = host_site.launch(LOOK_UP + "look_up data.test", "--rm", dns=[OUTSIDE])
    assert done.stdout == "203.0.113.60\n"
