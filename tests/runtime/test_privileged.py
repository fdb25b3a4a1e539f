"""Privileged containers. They get a kernel of their own."""

import json
import os
import stat
from pathlib import Path

import pytest

from tests.auth.members.conftest import team  # noqa: F401
from tests.auth.userns.conftest import site as user_site  # noqa: F401
from tests.support.site import run, sh
from tests.vm.inside import only_in_guest

pytestmark = only_in_guest


@pytest.fixture
def gpu_node():
    os.mknod(path := Path("/dev/nvidia77"), stat.S_IFCHR | 0o666, os.makedev(195, 77))
    yield path
    path.unlink()


async def test_it_has_everything_but_the_gpus_that_were_not_granted(engine, gpu_node):
    script = f"""
        grep -E '^(CapEff|Seccomp):' /proc/self/status | cut -f2
        mount -t tmpfs none /tmp && echo mounted
        echo box >/proc/sys/kernel/domainname && test -w /sys/class/net/lo/mtu && echo writable
        unshare -Urpf --mount-proc echo nested
        true </dev/kmsg && echo opened >/proc/1/fd/1
        test -e {gpu_node} || echo absent
        mknod {gpu_node} c 195 77; cat {gpu_node} 2>&1 | grep -o 'not permitted'
    """
    result = await run(engine, sh(script, privileged=True))
    rows = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    expected = f"{rows['CapEff']} 0 mounted writable nested opened absent not permitted"
    assert (result.stdout.decode().split(), result.stderr) == (expected.split(), b"")


async def test_its_other_users_hold_no_capability_and_reach_the_log(engine):
    script = "grep CapEff /proc/self/status >/proc/1/fd/1"
    result = await run(engine, sh(script, privileged=True, user="nobody"))
    assert result.stdout.split() == [b"CapEff:", b"0" * 16]


def test_it_is_refused_to_a_member(team):  # noqa: F811
    team.serve()
    done = team.alice.cli("launch", "-", input=json.dumps(sh("true", privileged=True)))
    assert (done.returncode, "for root alone" in done.stderr) == (125, True)


def test_it_is_refused_without_root(user_site):  # noqa: F811
    done = user_site.cli("launch", "-", input=json.dumps(sh("true", privileged=True)))
    assert (done.returncode, "for root alone" in done.stderr) == (125, True)
