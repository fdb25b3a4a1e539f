"""A port that is busy, or a helper that is killed, makes a request wait and does not fail it."""

import json
import os

import pytest

from tests.isolators.network.traffic import ask
from tests.isolators.network.world import KILLED_ONCE
from tests.support.driver import make_driver

SERVER = "import socket; s = socket.create_server(('', 8000)); print(flush=True); s.accept()"


def gpus(count):
    return {"resources": {"gpus": count}}


def test_requests_for_one_port_run_in_turn_and_hold_up_nobody(host_site):
    host_site.settings["nvidia_driver_root"] = make_driver(host_site.path / "driver", 2).root
    holder = host_site.guest(name="first", ports=["8000:80"], **gpus(1))
    waiting = [host_site.queued("true", ports=["0.0.0.0:8000:80"], **gpus(2)) for _ in range(3)]
    for status in waiting:
        assert status["message"] == "waiting for port 8000/tcp, which the container first has"
        assert status["gpus"] == []
    for ports in ([], ["8001:80"], ["8000:80/udp"]):
        done = host_site.launch("true", "--rm", ports=ports, queue_timeout=0, **gpus(1))
        assert done.returncode == 0, done.stderr

    host_site.ok("agent", "stop")
    assert host_site.status(waiting[0]["id"])["state"] == "queued"
    host_site.ok("rm", "-f", holder.id)
    ids = [status["id"] for status in waiting]
    for id in ids:
        host_site.ok("wait", id)
    starts = [host_site.status(id)["started"] for id in ids]
    assert starts == sorted(starts)


def test_a_picked_port_and_one_on_the_hosts_network_are_waited_for(host_site):
    picker = host_site.guest(ports=["80"])
    [port] = picker.ports
    named = [{"host": port, "container": 0, "env": ["PORT"]}]
    on_host = host_site.queued(network="host", ports=named)
    host_site.ok("rm", "-f", picker.id)
    host_site.once_running(on_host["id"])
    assert on_host["name"] in host_site.queued(ports=[f"{port}:80"])["message"]


@pytest.mark.skipif(not os.path.exists("/usr/bin/python3"), reason="needs the host's python3")
def test_a_port_that_a_container_bound_without_naming_it_is_waited_for(host_site):
    script = f'exec /usr/bin/python3 -c "{SERVER}"'
    holder = json.loads(host_site.launch(script, "--detach", "--json", network="host").stdout)
    host_site.popen("logs", "-f", holder["id"]).stdout.readline()
    waiting = host_site.queued("true", ports=["8000:80"])
    host_site.ok("rm", "-f", holder["id"])
    assert host_site.cli("wait", waiting["id"]).returncode == 0


def test_a_port_that_is_taken_after_submission_is_waited_for(world, host_site, servers):
    blocker = host_site.guest(ports=["7000:80"])
    id = host_site.queued(ports=["7000:80", "8000:80"])["id"]
    with world.host.socket() as external:
        external.bind(("127.0.0.1", 8000))
        external.listen()
        host_site.ok("rm", "-f", blocker.id)
        host_site.until(id, lambda status: "port 8000" in (status["message"] or ""))
        assert "it is taken by" in host_site.refusal(ports=["8000:80"])
    servers.start(host_site.once_running(id), 80)
    assert ask(world.host, "127.0.0.1", 8000)
    assert host_site.ok("ps", "-a", "-q").count("\n") == 1


@pytest.mark.parametrize("kills", [1, 4])
def test_a_launch_outlasts_an_nft_that_is_killed(host_site, kills):
    each_kill = (KILLED_ONCE.replace(".killed", f".{number}") for number in range(kills))
    host_site.shadow("nft", "\n".join(['if [ "$1" = -f ]; then', *each_kill, "fi"]))
    done = host_site.launch("echo ran", "--rm")
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr
    assert (host_site.path / "bin" / f"nft.{kills - 1}").exists()
