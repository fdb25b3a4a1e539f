"""Making the host's nvidia-uvm nodes, which CUDA needs and a freshly booted host lacks."""

import logging
import os
import stat
import subprocess
from contextlib import suppress

import anyio.to_thread

from asynccontainer.gpu.driver.files import Driver
from asynccontainer.gpu.driver.nodes import UVM_NODES, is_current, uvm_major

_log = logging.getLogger(__name__)
_MODPROBE_SECONDS = 20


async def ensure_uvm(driver: Driver) -> None:
    """A failure is no error: root's containers get nodes of their own, and NVML needs none."""
    if not _has_uvm(driver):
        await anyio.to_thread.run_sync(_make_uvm, driver, abandon_on_cancel=True)


def _has_uvm(driver: Driver) -> bool:
    major = uvm_major(dev := driver.dev)
    return major is not None and all(
        is_current(f"{dev}/{name}", major, minor) for name, minor in UVM_NODES.items()
    )


def _make_uvm(driver: Driver) -> None:
    is_root = os.geteuid() == 0
    # It loads the module too, and being setuid it works for any user.
    if (uvm_major(driver.dev) is None or not is_root) and (
        program := driver.program("nvidia-modprobe")
    ):
        try:
            subprocess.run(
                [program, "-u", "-c", "0"],
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MODPROBE_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            _log.warning("CUDA needs the nvidia-uvm module, which did not load: %s", error)
    if is_root and (major := uvm_major(driver.dev)) is not None:
        for name, minor in UVM_NODES.items():
            if not is_current(path := driver.dev / name, major, minor):
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                    os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
                    path.chmod(0o666)
