"""The bridge as people meet it: `run`, `ps`, `stats` and the example."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.isolators.network.traffic import UDP, dial
from tests.support.driver import make_driver
from tests.support.images import busybox_image

EXAMPLE = Path(__file__).parents[3] / "examples" / "web_service.py"


def test_run_is_on_the_bridge_and_the_tables_show_it(host_site):
    image = busybox_image(host_site.path / "layout").reference
    flags = ["-p", "8080:80", "--dns=192.0.2.53", "--add-host=db:192.0.2.7", "-h", "web"]
    id = host_site.ok("run", "-d", *flags, image, "sleep", "600").strip()
    files = host_site.ok("exec", id, "cat", "/etc/hosts", "/etc/resolv.conf")
    address = host_site.status(id)["address"]
    assert files.endswith(f"192.0.2.7\tdb\n{address}\tweb\nnameserver 192.0.2.53\n")
    assert re.search(r"PORTS.*\n.* 127.0.0.1:8080->80\b", host_site.ok("ps"))
    assert "NET IN" in host_site.ok("stats", "--no-stream")


def test_traffic_is_counted_while_it_runs_and_in_the_end(world, host_site):
    guest = host_site.guest()
    with guest.socket(UDP) as server, dial(world.host, guest.address, 7000, UDP) as client:
        server.bind(("0.0.0.0", 7000))
        server.settimeout(5)
        for _ in range(10):
            client.send(bytes(1000))
            server.recv(1000)
    [running] = json.loads(host_site.ok("stats", "--json"))
    host_site.ok("stop", guest.id)
    for usage in (running, host_site.status(guest.id)["usage"]):
        assert 0 < usage["net_sent"] < 1000 < 10_000 < usage["net_received"] < 12_000


@pytest.mark.skipif(not os.path.exists("/usr/bin/python3"), reason="needs the host's python3")
def test_the_example_of_a_web_service(world, host_site):
    host_site.settings["nvidia_driver_root"] = make_driver(host_site.path / "driver", 1).root
    command = world.host.command(sys.executable, EXAMPLE)
    done = subprocess.run(command, env=host_site.env, capture_output=True, text=True)
    assert re.match(r"http://127.0.0.1:\d+/ answers: GPU 0: ", done.stdout), done
    assert host_site.ok("ps", "-aq") == ""
