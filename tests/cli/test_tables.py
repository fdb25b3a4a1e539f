"""Every table fits a terminal of 80 columns, with each row on one line and each number whole."""

import json

import pytest

from tests.cli.helpers import ask, detach
from tests.cli.terminal import on_terminal
from tests.support.driver import MockGpu, make_driver

LONG_NAME = "a-sweep-over-learning-rates-and-batch-sizes-with-a-long-name"
PROGRAM = """
import json, sys
from asynccontainer.cli.display import views
getattr(views, sys.argv[1])(json.loads(sys.argv[2]))
"""
WHEN = "2020-01-01T00:00:00+00:00"


def shown(site, *arguments, **options):
    with on_terminal(site, *arguments, columns=80, NO_COLOR="1", **options) as terminal:
        terminal.finish()
    lines = terminal.screen.decode().splitlines()
    lines = [line for line in lines if not line.startswith("asynccontainer: ")]
    assert max(map(len, lines)) <= 80, "\n".join(lines)
    return lines


def row_of(lines, start):
    [row] = [line for line in lines if line.startswith(start)]
    return row


@pytest.mark.needs_cgroup("memory")
def test_the_tables_of_a_busy_gpu_host_fit(site):
    gpus = [MockGpu(nvswitch=18, cpus=tuple(range(0, 96, 2))) for _ in range(9)]
    driver = make_driver(site.path / "driver", gpus)
    site.settings["nvidia_driver_root"] = str(driver.root)
    running = detach(site, "exec sleep 600", name="train-1234", resources={"gpus": 8})
    queued = detach(site, "true", name=LONG_NAME, resources={"gpus": 2})

    lines = shown(site, "ps")
    assert row_of(lines, running).split()[1:4] == ["train-1234", "running", "8"]
    assert row_of(lines, queued).split()[2] == "queued"
    [message] = [each["message"] for each in ask(site, "ps") if each["id"] == queued]
    assert message in " ".join(" ".join(lines).split())

    header, *lines = shown(site, "stats", "--no-stream", running)
    assert {"CPU", "MEMORY", "GPU", "NAME"} <= set(header.split())
    assert (lines[0].split()[0], lines[0].split()[-1]) == (running, "train-1234")
    assert lines[1].startswith("a wider terminal adds READ")

    assert "train-1234" in row_of(shown(site, "gpus"), "7 ")
    lines = shown(site, "gpus", "--topology")
    assert " ".join(lines).split().count("NVS18") == 9 * 8
    assert all(uuid in " ".join(lines) for uuid in driver.uuids)
    assert " ".join(lines).split().count("92,") == 9
    assert shown(site, "usage")[0].split() == ["PERIOD", "USER", "GPU-HOURS"]


def test_settings_and_doctor_fit(site):
    assert row_of(shown(site, "settings"), "state_dir").endswith("environment")
    assert row_of(shown(site, "doctor"), "kernel").split()[1] == "ok"


def test_ps_keeps_each_port_whole(site):
    ports = [
        {"address": "192.168.100.200", "host": host, "container": 18888, "protocol": "udp"}
        for host in (45001, 45002)
    ]
    status = {"id": "0123456789ab", "name": LONG_NAME, "state": "provisioning", "gpus": []}
    status |= {"owner": "root", "created": WHEN, "ports": ports, "message": "port 45001 is in use"}
    _, first, message, second, hint = view(site, "containers", [status])
    assert first.startswith("0123456789ab  a-s")
    assert first.endswith(" 192.168.100.200:45001->18888/udp")
    assert second.strip() == "192.168.100.200:45002->18888/udp"
    assert message.strip() == "port 45001 is in use"
    assert hint.startswith("a wider terminal adds")


def test_images_keeps_a_long_name_whole(site):
    name = "registry.example.com:5000/research/vision/pytorch-nightly:24.01-py3"
    image = {"id": "sha256:" + "a" * 64, "owner": "root", "size": 2**33, "pulled": WHEN}
    assert name in " ".join(view(site, "images", [image | {"names": [name]}])).split()


def view(site, name, items):
    return shown(site, name, json.dumps(items), program=("-c", PROGRAM))
