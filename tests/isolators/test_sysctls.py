"""The kernel's parameters in a container, and what ordinary images need of them."""

import json
from pathlib import Path

import pytest

from asynccontainer.errors import SpecError
from asynccontainer.spec import parse_spec
from tests.support.registry import require
from tests.support.site import UserSite, run, sh
from tests.support.team import Team

CHOSEN = {"net.core.somaxconn": 77, "net.ipv4.ip_local_port_range": "2000 3000"}
SOCKETS = """
import socket
socket.socket().bind(("0.0.0.0", 80))
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
try:
    socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
except PermissionError:
    print("no raw socket", open("/proc/sys/net/core/somaxconn").read())
"""


def sockets(user):
    return {"command": ["/usr/bin/python3", "-c", SOCKETS], "user": user, "sysctls": CHOSEN}


def assert_low_ports_and_ping(caller, *users):
    for user in users:
        done = caller.cli("launch", "--rm", "-", input=json.dumps(sockets(user)))
        assert done.stdout == "no raw socket 77\n\n", done.stderr


@pytest.mark.needs_root("only root sets IPC parameters on every kernel")
async def test_parameters_are_the_containers_own(site):
    host = Path("/proc/sys/kernel/msgmax").read_text()
    chosen = {"kernel.msgmax": 4321, "fs.mqueue.msg_max": 12, "kernel.domainname": "lab"}
    script = "cd /proc/sys; cat kernel/msgmax fs/mqueue/msg_max kernel/domainname"
    async with site.engine() as engine:
        assert (await run(engine, sh(script, sysctls=chosen))).stdout == b"4321\n12\nlab\n"
        for user in ("0", "1000:1000"):
            assert (await run(engine, sockets(user))).stdout == b"no raw socket 77\n\n"
        closed = sockets("1000") | {"sysctls": {"net.ipv4.ip_unprivileged_port_start": 1024}}
        assert b"PermissionError" in (await run(engine, closed)).stderr
        for name, value, cause in [
            ("net.core.nothing", "1", "no such parameter"),
            ("net.core.somaxconn", "many", "does not take that value"),
            ("net.core.somaxconn", "1 2", "does not take that value"),
        ]:
            status = (await run(engine, sh("true", sysctls={name: value}))).status
            assert status.reason == "launch_failed"
            assert name in status.message
            assert cause in status.message
    assert Path("/proc/sys/kernel/msgmax").read_text() == host


@pytest.mark.needs_root("it makes accounts")
@pytest.mark.parametrize("subordinate", [True, False])
def test_any_user_binds_a_low_port_and_pings_without_root(tmp_path, subordinate):
    require("setpriv", "newuidmap")
    site = UserSite(tmp_path, subordinate=subordinate)
    try:
        assert_low_ports_and_ping(site, "0", "1000:1000")
    finally:
        assert site.close() == []


@pytest.mark.needs_root("it makes accounts")
def test_a_member_sets_only_what_takes_nothing_from_others(tmp_path):
    require("setpriv")
    team = Team(tmp_path)
    try:
        team.serve("[quotas.default]\nhost_network = false\n")
        assert_low_ports_and_ping(team.alice, "0", "1000:1000")
        assert_low_ports_and_ping(team.carol, "1000:1000")
        for fields, cause in [
            ({"sysctls": {"net.ipv4.tcp_congestion_control": "bbr"}}, "root alone"),
            ({"network": "bridge", "hosts": {"host": "host-gateway"}}, "host_network"),
        ]:
            done = team.alice.cli(
                "launch", "--no-start", "-", input=json.dumps(sh("true", **fields))
            )
            assert cause in done.stderr
    finally:
        assert team.close() == []


@pytest.mark.parametrize(
    ("sysctls", "fields", "cause"),
    [
        ({"vm.swappiness": 1}, {}, "whole host's"),
        ({"kernel.hostname": "a"}, {}, '"hostname"'),
        ({"net/../vm/swappiness": 1}, {}, "name with dots"),
        ({"net...vm": 1}, {}, "name with dots"),
        ({"net.core.somaxconn": ""}, {}, "one line"),
        ({"net.ipv4.ping_group_range": "all"}, {}, "first and last group"),
        ({"net.ipv4.conf.eth0.rp_filter": 1}, {}, '"default"'),
        ({"net.core.somaxconn": 1}, {"network": "host"}, "host's own"),
        ({"kernel.shmmax": 1}, {"ipc": "host"}, "host's own"),
    ],
)
def test_a_parameter_that_is_not_the_containers_own_is_refused(sysctls, fields, cause):
    with pytest.raises(SpecError, match=cause):
        parse_spec(sh("true", sysctls=sysctls, **fields))
