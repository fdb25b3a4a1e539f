"""An ordinary user's MPS daemon."""

from tests.support.driver import make_driver
from tests.support.mps import add_mps
from tests.support.site import sh


def test_a_users_container_reaches_its_daemon(site):
    driver = make_driver(site.path / "driver", gpus=1)
    add_mps(driver)
    site.settings["nvidia_driver_root"] = str(driver.root)
    script = "echo get_default_active_thread_percentage | nvidia-cuda-mps-control"
    spec = sh(script, resources={"gpus": {"share": 0.5, "mps": True}})
    result = site.cli("launch", "--rm", site.spec_file(spec))
    assert (result.returncode, result.stdout) == (0, "100.0\n"), result.stderr
