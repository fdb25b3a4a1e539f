"""A real Slurm with one machine, in namespaces of its own, beneath cgroups that the test made.

Its cgroup namespace begins there, and the hierarchies are mounted anew, so Slurm sees no other.
Everything in it ends with its pid 1.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from asynccontainer.linux.cgroups import find_hierarchies
from asynccontainer.protocol.frames import new_id
from tests.support.driver import TRIPLET, MockGpu, make_driver
from tests.support.users import CHECKOUT, Account

# As scripts/unpack-slurm leaves it.
UNPACKED = CHECKOUT / ".cache/slurm/usr"
LIBRARIES = UNPACKED / "lib" / TRIPLET
# Neither NVML's index nor Slurm's number is the minor, and Slurm is not given nvidia0.
MINORS = (3, 0, 2, 1)
CONFIG = """\
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile={path}/slurmctld.log
SlurmdLogFile={path}/slurmd.log
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
KillWait=2
ReturnToService=2
GresTypes=gpu
PluginDir={libraries}/slurm-wlm
{tracking}
NodeName=node NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:3
PartitionName=all Nodes=node Default=YES
"""
CONFINED = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"
LOOSE = "ProctrackType=proctrack/pgid\nTaskPlugin=task/none"
INIT = """\
set -e
hostname node
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # getaddrinfo wants an address besides loopback's own.
mount -n --bind {path}/hosts /etc/hosts
mount -n -t tmpfs -o mode=755 tmpfs /var/lib
# slurmd has the path of slurmstepd built in.
mount -n -t overlay -o lowerdir={unpacked}/sbin:/usr/sbin overlay /usr/sbin
umount -n --lazy /sys/fs/cgroup
{mounts}
mkdir -p /run/munge /run/slurm/state /run/slurm/spool
head -c 64 /dev/urandom > /run/munge/key
chmod 600 /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld
slurmd
echo ready
read _ || true
"""


def until(condition, what):
    """Slurm offers no event to wait for."""
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, path, *, confined):
        self.path, self.confined = path, confined
        self.work = path / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.driver = make_driver(path / "driver", [MockGpu(minor=each) for each in MINORS])
        self.cgroups = []
        self._init = None
        self._configure()
        self.account = Account(path / "account", reach=[path])
        self.env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{UNPACKED}/bin:/usr/sbin:/usr/bin",
            "LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES}/slurm-wlm",
            "SLURM_CONF": str(path / "slurm.conf"),
            "ASYNCCONTAINER_NVIDIA_DRIVER_ROOT": str(self.driver.root),
            "PYTHONPATH": str(CHECKOUT),
        }

    def uuid(self, number):
        """Of the GPU that Slurm calls `number`."""
        return self.driver.uuids[MINORS.index(number + 1)]

    def _configure(self):
        tracking = CONFINED if self.confined else LOOSE
        files = {
            "slurm.conf": CONFIG.format(path=self.path, tracking=tracking, libraries=LIBRARIES),
            "gres.conf": f"NodeName=node Name=gpu File={self.driver.root}/dev/nvidia[1-3]\n",
            "cgroup.conf": "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n",
            "plugstack.conf": "",
            "hosts": "127.0.0.1 localhost node\n",
        }
        for name, text in files.items():
            (self.path / name).write_text(text)

    def start(self):
        name = f"asynccontainer-test-{new_id()}"
        hierarchies = find_hierarchies()
        mounts = ["mount -n -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup"]
        for each in hierarchies:
            folder = Path(each.own, name)
            folder.mkdir()
            self.cgroups.append(folder)
            if "cpuset" in each.controllers:
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (folder / file).write_text((folder.parent / file).read_text())
            kind = "cgroup2" if each.version == 2 else f"cgroup -o {','.join(each.controllers)}"
            mounts.append(f"mkdir -p {each.top}; mount -n -t {kind} cgroup {each.top}")
            if len(each.controllers) > 1:
                mounts += [f"ln -s {each.top} /sys/fs/cgroup/{one}" for one in each.controllers]
        enter = "".join(f"echo $$ > {folder}/cgroup.procs && " for folder in self.cgroups)
        command = self.account.as_root(
            *("unshare", "--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--fork"),
            *("--mount-proc", "--kill-child", "--propagation", "private", "bash", "-c"),
            INIT.format(path=self.path, unpacked=UNPACKED, mounts="\n".join(mounts)),
        )
        self._init = subprocess.Popen(
            ["sh", "-c", enter + 'exec "$@"', "sh", *command],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._init.stdout.readline() == b"ready\n"
        children = Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children")
        self._pid = children.read_text().split()[0]
        until(lambda: self.sh("sinfo -h -o %t").stdout.strip() == "idle", "the node")

    def sh(self, script, *, user=False):
        """As on a login node: in the cluster's namespaces and cgroups, and in no job."""
        enter = "".join(f"echo $$ > {folder}/cgroup.procs && " for folder in self.cgroups)
        command = ["sh", "-c", enter + 'exec "$@"', "sh", "nsenter", "-a", "-t", self._pid]
        env = self.env
        if user:
            ids = [f"--reuid={self.account.uid}", f"--regid={self.account.gid}", "--init-groups"]
            command += ["setpriv", *ids]
            env = self.account.environment(env)
        command += ["env", f"--chdir={self.work}", "bash", "-c", script]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(command, env=env, timeout=120, **options)

    def out(self, script, **options):
        done = self.sh(script, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, script, options="", *, user=False):
        file = self.work / f"{new_id()}.sh"
        file.write_text(f"#!/bin/bash\n{script}\n")
        return self.out(f"sbatch --parsable {options} {file}", user=user).strip()

    def output(self, job):
        file = self.work / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def printed(self, job, word):
        until(lambda: word in self.output(job) or self.has_ended(job), f"{word} from job {job}")
        assert word in self.output(job), self.output(job)
        return self.output(job)

    def has_ended(self, job):
        return job not in self.out("squeue -h -o %F").split()

    def finish(self, job):
        until(lambda: self.has_ended(job), f"the end of job {job}")
        return self.output(job)

    def processes(self):
        """The pids of the package's processes and of containers' commands."""
        table = [line.split(None, 2) for line in self.out("ps -e -o pid=,s=,args=").splitlines()]
        return [
            pid
            for pid, state, words in table
            if state != "Z"
            and (words == "sleep 999" or "asynccontainer" in words.replace(str(self.path), ""))
            and pid != "1"
        ]

    def job_cgroups(self, job):
        return [found for top in self.cgroups for found in top.rglob(f"job_{job}")]

    def close(self):
        if self._init:
            self._init.communicate()
        self.account.close()
        for top in self.cgroups:
            for folder, _, _ in os.walk(top, topdown=False):
                until(lambda folder=folder: _removes(folder), f"{folder} to empty")


def _removes(folder):
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True
