"""The command that happens to start the agent passes nothing on to later containers."""

import os
import resource
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.agents import agent_pid
from tests.support.needs import IS_ROOT
from tests.support.site import UserSite, sh

REPORT = """
grep -E 'Cpus_allowed_list|SigIgn|SigBlk|Umask' /proc/self/status
cut -d ' ' -f 19,41 /proc/self/stat
cat /proc/self/oom_score_adj /proc/self/limits /proc/self/personality
ionice
head -c 3000000 /dev/zero
"""


def throttle():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.nice(19)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("900")
    for limit, soft in ((resource.RLIMIT_FSIZE, 1 << 20), (resource.RLIMIT_CPU, 60)):
        resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
    os.umask(0o777)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


@pytest.mark.needs_root("only root can take back a lowered priority")
def test_a_throttled_first_command_leaves_later_containers_alone(site):
    if not all(map(shutil.which, ["ionice", "setarch"])):
        pytest.skip("needs util-linux")
    spec = site.spec_file(sh(REPORT))
    usual = site.cli("launch", spec, check=True).stdout
    site.cli("agent", "stop", check=True)

    (here := site.path / "here").mkdir()
    command = ["setarch", "-R", *site.command("ps")]
    first = subprocess.run(
        command, env=site.env, cwd=here, preexec_fn=throttle, capture_output=True, text=True
    )
    assert (first.returncode, first.stderr) == (0, "")
    later = site.cli("launch", spec, check=True).stdout
    assert (later.rstrip("\0"), later.count("\0")) == (usual.rstrip("\0"), 3_000_000)
    assert psutil.Process(agent_pid(site)).cwd() == "/"


def test_a_soft_limit_of_a_foreground_agent_cuts_no_output_short(site):
    def limit():
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard))

    site.start_agent(preexec_fn=limit)
    done = site.cli("launch", site.spec_file(sh("head -c 3000000 /dev/zero")))
    assert (len(done.stdout), done.stderr) == (3_000_000, "")


def test_an_agent_without_root_warns_of_what_it_cannot_undo(tmp_path):
    if not IS_ROOT:
        pytest.skip("needs root: it makes an account")
    site = UserSite(tmp_path)

    def lower():
        os.nice(19)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))

    try:
        first = site.cli("ps", preexec_fn=lower)
        assert first.returncode == 0
        for told in (first.stderr, (site.state_dir / "agent.log").read_text()):
            assert "cannot undo a hard limit on file size, nice 19" in told
    finally:
        assert site.close() == []
