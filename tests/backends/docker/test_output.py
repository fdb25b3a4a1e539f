"""Docker holds some of a container's output itself, on the way to the supervisor."""

import json
import time

from tests.backends.docker.test_daemon import DOCKER
from tests.engine.test_log_limit import count, until_blocked, zeros
from tests.support.dockerd import until
from tests.support.site import init_of, sh


def test_a_slow_client_gets_what_docker_still_held_at_the_end(dockerd, site):
    # Its writes stop after a second without progress, and so leave every buffer on the way full.
    script = """
        while timeout 1 head -c 4096 /dev/zero; do echo >> /count; done 2> /dev/null
        exit $(($(wc -l < /count) % 251))
    """
    client = site.popen("launch", site.spec_file(sh(script, log_limit="4M", **DOCKER)), bufsize=0)
    first = client.stdout.read(1)
    while dockerd("ps", "--quiet"):
        time.sleep(0.1)
    size = len(first) + count(client.stdout)
    assert (size / 4096 % 251, client.stderr.read()) == (client.wait(), b"")


def test_a_timeout_ends_a_container_whose_output_waits(dockerd, site):
    spec = zeros(1 << 30, log_limit="4M", name="box", timeout=3, stop_grace=1, **DOCKER)
    client = site.popen("launch", site.spec_file(spec), bufsize=0)
    client.stdout.read(1)
    until_blocked(site)
    assert site.cli("wait", "box").returncode == 124


def test_the_log_says_where_the_connection_to_docker_was_lost(dockerd, site):
    spec = site.spec_file(sh("exec sleep 600", name="box", **DOCKER))
    shim = init_of(json.loads(site.cli("launch", "-d", "--json", spec).stdout))
    (attached,) = (each for each in shim.children() if "start" in each.cmdline())
    attached.kill()
    until(lambda: "output may be missing here" in site.cli("logs", "box").stderr)
