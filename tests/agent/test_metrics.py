"""The Prometheus endpoint."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from asynccontainer.errors import SettingsError
from asynccontainer.settings import Settings
from tests.gpu.test_containers import detach, job
from tests.gpu.test_idle import idle_for
from tests.support.driver import GIB, MockGpu, make_driver
from tests.support.site import sh

MODEL = 'odd "\\ model'


@pytest.fixture
def port():
    """Bound but not listening, so that it stays ours and the agent may still have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def fetch(port, path="/metrics", method="GET"):
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def listeners(process):
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(each.laddr) for each in connections if each.status == "LISTEN"]


def test_a_scrape_tells_the_pool_the_queue_the_times_and_each_containers_use(site, port):
    driver = make_driver(site.path / "driver", [MockGpu(name=MODEL)])
    site.settings["nvidia_driver_root"] = driver.root
    agent = site.start_agent("--metrics", port)
    assert listeners(agent) == [("127.0.0.1", port)]
    site.cli("launch", site.spec_file(sh("true")))
    for name in ("holder", "waiter"):
        site.cli("launch", "-d", site.spec_file(sh("sleep 600", name=name, resources={"gpus": 1})))
    driver.occupy(0, memory_used=GIB, utilization=50)

    families = text_string_to_metric_families(fetch(port)[1])
    samples = [sample for family in families for sample in family.samples]

    def value(metric, **labels):
        named = [each for each in samples if each.name == f"asynccontainer_{metric}"]
        [found] = [each.value for each in named if labels.items() <= each.labels.items()]
        return found

    assert value("gpu_held_ratio", model=MODEL) == value("gpu_healthy", index="0") == 1
    assert value("gpu_memory_used_bytes") == value("container_gpu_memory_bytes") == GIB
    assert value("container_gpu_load_ratio", name="holder") == 0.5
    assert value("containers", state="queued") == value("containers", state="running") == 1
    assert value("queue_wait_seconds_count") == value("launch_seconds_count") == 2
    assert value("containers_ended_total", reason="exited") == 1
    assert value("queue_oldest_seconds") > 0
    assert value("container_gpu_seconds_total", name="holder") > 0


def test_a_scrape_tells_how_long_a_holder_has_been_idle(site, port):
    site.settings["nvidia_driver_root"] = make_driver(site.path / "driver", 2).root
    site.start_agent("--metrics", port)
    detach(site, job(name="holder", idle_timeout=600))
    idle_for(site, 1)
    families = {each.name: each.samples for each in text_string_to_metric_families(fetch(port)[1])}
    [gpu] = families["asynccontainer_gpu_idle_seconds"]
    [holder] = families["asynccontainer_container_gpu_idle_seconds"]
    assert (gpu.labels["index"], holder.labels["name"]) == ("0", "holder")
    assert gpu.value == holder.value >= 1


def test_slow_and_mistaken_scrapers_hold_nobody_up(site, port):
    site.start_agent("--metrics", port, "--isolation", "")
    with ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"GET /met")
        assert fetch(port)[0] == 200
        assert site.cli("launch", site.spec_file(sh("true"))).returncode == 0
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(b"\xff\0\n\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 400")
    assert (fetch(port, "/")[0], fetch(port, method="DELETE")[0]) == (404, 405)


def test_by_default_nothing_listens_and_nothing_is_imported(site):
    assert listeners(site.start_agent()) == []
    script = "import sys, asynccontainer.agent.daemon; exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_taken_port_is_an_agents_error_but_keeps_nobody_from_their_containers(site):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        refused = site.cli("agent", "--metrics", port)
        assert (refused.returncode, "Address already in use" in refused.stderr) == (1, True)
        assert site.cli("ps", "--metrics", port).returncode == 0


@pytest.mark.parametrize(
    ("text", "meaning"),
    [("0.0.0.0:80", ("0.0.0.0", 80)), ("[::1]:9464", ("::1", 9464)), ("off", None)],
)
def test_the_setting_takes_an_address(text, meaning):
    assert Settings.parse({"state_dir": "/state", "metrics": text}).metrics == meaning


@pytest.mark.parametrize("text", ["", "0", "65536", ":80", "::1:80", "host.example:80", "yes"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(SettingsError, match="PORT or ADDRESS:PORT"):
        Settings.parse({"state_dir": "/state", "metrics": text})


def test_doctor_leaves_the_agent_its_port(site, port):
    assert site.cli("ps", "--metrics", port).returncode == 0
    checks = json.loads(site.cli("doctor", "--json").stdout)["checks"]
    assert {check["name"]: check["result"] for check in checks}["container"] == "ok"
