"""An agent under the guest's systemd, and a GPU container that reports on itself."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from asynccontainer.client.blocking import Client
from asynccontainer.settings import sources
from tests.support.driver import make_driver
from tests.support.site import sh
from tests.vm.inside import IN_GUEST, systemctl

PROGRAM = Path(sys.executable).with_name("asynccontainer")
AWKWARD_NAMES = ["a b %n é;", "${HOME} \"q\" 'r' \\s", "line\nbreak"]

RESOURCES = {"gpus": "device=0", "memory": "128M", "cpus": 0.5, "pids": 50}
LIMITS = {"memory.max": str(128 << 20), "cpu.max": "50000 100000", "pids.max": "50"}
# With no driver in the kernel, a node that the cgroup allows gives ENXIO, and any other EPERM.
# It prints the verdict whenever that changes, and when asked.
WATCHER = """
probe() {
    { true < /mnt/$1; } 2> /control/error
    read error < /control/error
    case $error in *"not permitted"*) is=denied ;; *"No such device"*) is=allowed ;; *) is=? ;; esac
}
while :; do
    [ -e /control/finish ] && last= finishing=1
    probe nvidia0; now="own $is"
    probe nvidia1; now="$now, other $is"
    [ "$now" = "$last" ] || echo "$now"
    last=$now
    [ "$finishing" ] && exit 7
    sleep 0.1
done
"""
VERDICT = b"own allowed, other denied\n"


def install_program(folder):
    """A copy of the installed script, as if pip had put it there."""
    folder.mkdir(exist_ok=True)
    return shutil.copy(PROGRAM, folder)


def wait_until(condition, what):
    """For changes in systemd, of which systemctl can await none."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"still waiting until {what}"
        time.sleep(0.2)


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")


def unit_of(pid):
    parts = cgroup_of(pid).split("/")
    return [part for part in parts if part.endswith((".scope", ".service"))][-1]


class Service:
    """The printed unit, installed as its heading says."""

    def __init__(self, name):
        assert IN_GUEST, "only the guest may be given units"
        self.name = f"{name}.service"
        self._file = Path("/etc/systemd/system", self.name)

    def install(self, settings, program=PROGRAM):
        flags = [f"{sources.flag(name)}={text}" for name, text in settings.items()]
        self._file.write_bytes(subprocess.check_output([program, "agent", "--print-unit", *flags]))
        systemctl("daemon-reload")
        self.control("enable", "--now")

    def control(self, *arguments):
        return systemctl(*arguments, self.name)

    def show(self, name):
        return self.control("show", "--value", "--property", name)

    def remove(self):
        if self._file.exists():
            print(subprocess.getoutput(f"journalctl --no-pager --unit {self.name}"))
            self.control("disable", "--now")
            self._file.unlink()


class GpuHost:
    """Two stand-in GPUs, and settings that leave the cgroups to the engine."""

    def __init__(self, path):
        self.path = path
        self.settings = {
            "state_dir": str(path / "state"),
            "lease_dir": str(path / "leases"),
            "nvidia_driver_root": str(path / "driver"),
        }
        # With a socket, it never starts an agent behind the test's back.
        self.client = Client({"socket": str(path / "state/agent.sock")})

    def install_driver(self):
        return make_driver(self.path / "driver", gpus=2)

    def launch(self, spec, name):
        raw = json.dumps(spec).encode()
        id = self.client.submit(raw, "/", "spec", name=name, lifetime="kept")["id"]
        return self.client.call("launched", ref=id)

    def watcher_spec(self):
        (self.path / "control").mkdir(exist_ok=True)
        volumes = [f"{self.path}/driver/dev:/mnt", f"{self.path}/control:/control"]
        return sh(WATCHER, resources=RESOURCES, volumes=volumes)

    def start_work(self):
        """`watcher` holds the first GPU, and `next` queues for it."""
        self.launch(self.watcher_spec(), "watcher")
        return self.queue_behind_watcher()

    def queue_behind_watcher(self):
        assert next(iter(self.client.logs("watcher", follow=True)))[1] == VERDICT
        queued = self.launch(sh("nvidia-smi -L", resources={"gpus": "device=0"}), "next")
        assert queued["state"] == "queued"
        return self.status("watcher")

    def status(self, name):
        return self.client.call("status", ref=name)

    def output(self, name):
        return b"".join(data for _, data in self.client.logs(name))

    def holders(self):
        return [id for gpu in self.client.call("gpus") for id in gpu["containers"]]

    def check_unchanged(self, before):
        now = self.status("watcher")
        assert (now["state"], now["pid"], now["gpus"]) == ("running", before["pid"], before["gpus"])
        assert self.holders() == [before["id"]]
        assert self.status("next")["state"] == "queued"
        cgroup = Path(f"/sys/fs/cgroup{cgroup_of(now['pid'])}")
        assert {name: (cgroup / name).read_text().strip() for name in LIMITS} == LIMITS

    def check_work_goes_on(self, before):
        """The watcher is as it was and never lost its GPU, which passes on when it ends."""
        self.check_unchanged(before)
        (self.path / "control/finish").touch()
        assert self.client.call("wait", ref="watcher")["exit_code"] == 7
        assert self.output("watcher") == VERDICT * 2
        self.check_next_has_run(before)

    def check_next_has_run(self, watcher):
        ended = self.client.call("wait", ref="next")
        assert (ended["reason"], ended["exit_code"]) == ("exited", 0), ended
        assert watcher["gpus"][0] in self.output("next").decode()
        assert self.holders() == []


def scope_of(status):
    """The delegated scope that holds a container and its supervisor."""
    scope = unit_of(status["pid"])
    assert scope.endswith(".scope"), cgroup_of(status["pid"])
    assert unit_of(psutil.Process(status["pid"]).ppid()) == scope
    assert systemctl("show", "--value", "--property", "Delegate", scope) == "yes"
    return scope
