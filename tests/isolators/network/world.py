"""A host and an outside, made of namespaces that have no link to this machine's network."""

import ctypes
import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.site import Site, sh

HOST, OUTSIDE = "198.51.100.2", "198.51.100.1"
# Held by the outside, and reached from the host by its default route.
FAR, LINK_LOCAL = "203.0.113.9", "169.254.77.7"

# For `HostSite.shadow`: the first call of the program is killed.
KILLED_ONCE = 'if mkdir "$0.killed" 2>/dev/null; then kill -KILL $$; fi'

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    """The network namespace of a process."""

    def __init__(self, pid):
        self.pid = pid

    def command(self, *arguments):
        return ["nsenter", f"--target={self.pid}", "--net", *map(str, arguments)]

    def run(self, script):
        command = self.command("sh", "-ec", script)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def socket(self, kind=socket.SOCK_STREAM, family=socket.AF_INET, protocol=0):
        """A socket stays in the namespace of the thread that made it."""

        def make():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if _libc.setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns")
            return socket.socket(family, kind, protocol)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make).result()

    def links(self):
        return {link["ifname"]: link for link in json.loads(self.run("ip -json link"))}


class Machine(Network):
    """New network and mount namespaces, which last until `close`."""

    def __init__(self):
        command = ["unshare", "--net", "--mount", "--propagation=slave", "sh", "-c", "echo; cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"\n"
        super().__init__(self._holder.pid)
        # A new namespace inherits this machine's choices.
        self.run(
            "ip link set lo up; cd /proc/sys/net/ipv4; echo 0 > ip_forward;"
            "for each in all default; do echo 0 > conf/$each/rp_filter; done"
        )

    def command(self, *arguments):
        return super().command("--mount", *arguments)

    def close(self):
        self._holder.communicate()


class World:
    """The host's `uplink` leads to the outside, which is its default gateway."""

    def __init__(self, path):
        path.mkdir()
        self._machines = []
        self.host, self.outside = self.machine(), self.machine()
        self.resolv_conf = path / "resolv.conf"
        self.resolv_conf.write_text(f"nameserver {FAR}\n")
        (path / "sys").mkdir()
        self.join("uplink", HOST, self.outside, OUTSIDE)
        self.host.run(
            f"ip route add default via {OUTSIDE};"
            # With systemd-resolved, /run has this machine's name servers, and the file links there.
            "mount -n -t tmpfs run /run; mkdir -p /run/systemd/resolve;"
            "file=$(readlink -m /etc/resolv.conf);"
            "case $file in /run/*) install -D /dev/null $file; esac;"
            f"mount -n --bind '{self.resolv_conf}' /etc/resolv.conf;"
            # /sys/class/net shows the network of whoever mounted it.
            f"cd '{path}'; mount -n -t sysfs sysfs sys;"
            "mount -n --rbind /sys/fs/cgroup sys/fs/cgroup; mount -n --move sys /sys"
        )
        self.outside.run(f"ip address add {FAR} dev lo; ip address add {LINK_LOCAL} dev lo")

    def machine(self):
        self._machines.append(Machine())
        return self._machines[-1]

    def join(self, link, address, other, other_address):
        """Lay a cable from the host to another machine."""
        self.host.run(
            f"ip link add {link} type veth peer name wire netns {other.pid};"
            f"ip address add {address}/24 dev {link}; ip link set {link} up"
        )
        other.run(f"ip address add {other_address}/24 dev wire; ip link set wire up")

    def traces(self):
        """What an engine may change on the host, and has to put back."""
        return {
            "links": sorted(self.host.links()),
            "rules": self.host.run("nft --stateless list ruleset"),
            "routes": self.host.run("ip -4 route"),
            "forwarding": self.host.run("cd /proc/sys/net/ipv4; grep . conf/*/forwarding"),
            "loopback": self.host.run("cd /proc/sys/net/ipv4; grep . conf/*/route_localnet"),
        }

    def close(self):
        for machine in self._machines:
            machine.close()


class Guest(Network):
    """A running container."""

    def __init__(self, status):
        assert status["state"] == "running", status
        super().__init__(status["pid"])
        self.status, self.id, self.address = status, status["id"], status["address"]
        self.ports = [port["host"] for port in status["ports"]]

    @property
    def gateway(self):
        return json.loads(self.run("ip -json route show default"))[0]["gateway"]

    @property
    def link(self):
        [link] = [link for name, link in self.links().items() if name != "lo"]
        return link


class HostSite(Site):
    """Every command, agent and engine of this site runs inside `host`."""

    def __init__(self, path, host, lease_dir=None):
        super().__init__(path, lease_dir)
        self.host = host

    def sibling(self):
        path = self.path / f"sibling-{len(self._siblings)}"
        self._siblings.append(HostSite(path, self.host, self.settings["lease_dir"]))
        return self._siblings[-1]

    def engine(self, **more):
        raise AssertionError("an engine in this process would act on this machine's network")

    def command(self, *arguments):
        return self.host.command(*super().command(*arguments))

    @property
    def env(self):
        env = super().env
        return env | {"PATH": f"{self.path / 'bin'}:{env['PATH']}"}

    def shadow(self, program, script):
        """Have the script run before each call of the real program."""
        wrapper = self.path / "bin" / program
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.parent.chmod(0o777)
        wrapper.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which(program)} "$@"\n')
        wrapper.chmod(0o755)

    def ok(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def launch(self, script, *flags, **fields):
        """Run a bridged container, and give the finished command."""
        spec = sh(script, **{"network": "bridge"} | fields)
        return self.cli("launch", *flags, self.spec_file(spec))

    def guest(self, **fields):
        done = self.launch("exec sleep 600", "--detach", "--json", **fields)
        assert done.returncode == 0, done.stderr
        return Guest(json.loads(done.stdout))

    def queued(self, script="exec sleep 600", **fields):
        """The status of a bridged container that has to wait."""
        done = self.launch(script, "--detach", "--json", **fields)
        assert done.returncode == 0, done.stderr
        status = json.loads(done.stdout)
        assert status["state"] == "queued", status
        return status

    def until(self, ref, condition):
        """Its first status that meets the condition, for a change that no event announces."""
        deadline = time.monotonic() + 30
        while not condition(status := self.status(ref)):
            assert status["state"] != "terminated", status
            assert time.monotonic() < deadline, status
        return status

    def once_running(self, ref):
        return Guest(self.until(ref, lambda status: status["state"] == "running"))

    def refusal(self, **fields):
        done = self.launch("true", "--rm", **fields)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        return done.stderr

    def status(self, ref):
        return json.loads(self.ok("inspect", ref))

    def _empty(self):
        if (self.state_dir / "state.db").exists():
            if containers := self.cli("ps", "-a", "-q").stdout.split():
                self.cli("rm", "-f", *containers)
            self.cli("agent", "stop")
