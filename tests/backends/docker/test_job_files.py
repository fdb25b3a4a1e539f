"""A Marathon app in Marathon's default container."""

import pytest

from tests.support.dockerd import IMAGE
from tests.support.driver import make_driver


@pytest.mark.needs_cgroup("cpu", "memory", "pids")
def test_an_app_runs_through_docker_with_a_gpu(dockerd, site):
    driver = make_driver(site.path / "driver", 1)
    site.settings["nvidia_driver_root"] = driver.root
    (site.path / "input").write_text("fetched\n")
    script = "pwd; cat $MESOS_SANDBOX/input; echo $((PORT0 > 0)) $NVIDIA_VISIBLE_DEVICES; exit 3"
    app = {
        "id": "/a",
        "args": ["sh", "-c", script],
        "gpus": 1,
        "uris": [str(site.path / "input")],
        "container": {"docker": {"image": IMAGE}},
    }
    done = site.cli("launch", "--rm", site.spec_file(app))
    assert done.stdout.split() == ["/", "fetched", "1", driver.uuids[0]], done.stderr
    assert done.returncode == 3
