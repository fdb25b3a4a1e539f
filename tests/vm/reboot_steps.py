"""What test_reboot.py has the guest do, as `python -m tests.vm.reboot_steps STEP…`."""

import sys
from pathlib import Path

from tests.agent.hosts.systemd import GpuHost, Service, scope_of
from tests.vm.inside import systemctl

# The leases stay on the disk too, which is harder than a /run that starts empty.
HOST = GpuHost(Path("/var/tmp/reboot"))


def install():
    HOST.install_driver()
    Service("asynccontainer").install(HOST.settings)


def work():
    scope_of(HOST.start_work())


def check():
    # The rest of an ordinary boot, which starts what has been enabled.
    systemctl("start", "multi-user.target")
    watcher = HOST.client.call("wait", ref="watcher")
    assert (watcher["state"], watcher["reason"]) == ("terminated", "lost"), watcher
    HOST.check_next_has_run(watcher)
    for name in ("watcher", "next"):
        HOST.client.call("remove", ref=name)


if __name__ == "__main__":
    for step in sys.argv[1:]:
        {"install": install, "work": work, "check": check}[step]()
