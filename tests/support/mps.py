"""The MPS programs for the mock driver."""

import subprocess

from tests.support.driver import SOURCES


def add_mps(driver):
    """Gives the path of the file that, once it exists, keeps a daemon from starting."""
    control = driver.root / "bin/nvidia-cuda-mps-control"
    subprocess.run(["cc", "-Wall", "-Werror", "-o", control, SOURCES / "mps.c"], check=True)
    control.with_name("nvidia-cuda-mps-server").hardlink_to(control)
    return control.with_name("broken")
