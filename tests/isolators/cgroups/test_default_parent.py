"""An engine with no --cgroup-parent, in a program that the test has put in a cgroup of its own."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.isolators.cgroups.inspection import IS_V2, cgroups_of
from tests.support.site import launch, sh

pytestmark = pytest.mark.needs_root("it makes or changes cgroups itself")

PROGRAM = """
import asyncio, json, pathlib, sys
from asynccontainer import Containerizer, LaunchError

async def main():
    async with Containerizer(state_dir=sys.argv[1], isolation="") as engine:
        for resources in json.loads(sys.argv[2]):
            try:
                job = await engine.launch({"command": ["sleep", "600"], "resources": resources})
            except LaunchError as error:
                print(json.dumps(str(error)))
            else:
                pid = (await job.status()).pid
                print(json.dumps(pathlib.Path(f"/proc/{pid}/cgroup").read_text()))
                await job.stop()

asyncio.run(main())
"""


@pytest.fixture
async def homes(site):
    """A fresh cgroup in each hierarchy."""
    async with site.engine() as engine:
        status = await launch(engine, sh("exec sleep 600", resources={"pids": 9}))
    directories = [directory.with_name("home") for directory in cgroups_of(status.pid)]
    for directory in directories:
        directory.mkdir()
    yield directories
    for directory in directories:
        directory.rmdir()  # Fails if anything was left in or beneath it.


def launch_from(homes, site, *resources, shell="exec", first=":"):
    join = "".join(f"echo $$ > {directory}/cgroup.procs; " for directory in homes)
    program = [sys.executable, "-c", PROGRAM, site.path / "embedded", json.dumps(resources)]
    script = f'{join}{first}; {shell} "$@"; exit'
    output = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script, "sh", *program])
    return [json.loads(line) for line in output.splitlines()]


async def test_containers_stay_beneath_the_engines_own_cgroup(site, homes):
    plain, capped = launch_from(homes, site, {}, {"cpus": 1, "memory": "64M", "pids": 9})
    assert "/home/asynccontainer-" in plain
    assert capped.count("/home/asynccontainer-") == len(homes)


@pytest.mark.skipif(not IS_V2, reason="only cgroup v2 keeps processes out of inner cgroups")
async def test_a_cgroup_shared_with_others_is_left_alone_and_caps_are_refused(site, homes):
    capped, plain = launch_from(homes, site, {"pids": 9}, {}, shell="command")
    assert "holds other processes" in capped
    assert "--cgroup-parent" in capped
    assert "/home/asynccontainer-" in plain


@pytest.mark.skipif(IS_V2, reason="only on cgroup v1 can one controller be unmounted")
async def test_a_cap_without_its_controller_is_refused(site, homes):
    hide = "umount /sys/fs/cgroup/pids"
    refused, other = launch_from(homes, site, {"pids": 9}, {"memory": "64M"}, first=hide)
    assert refused.startswith("cannot enforce resources.pids")
    assert "/home/asynccontainer-" in other


@pytest.mark.skipif(not os.path.ismount("/sys/fs/cgroup/unified"), reason="needs a hybrid host")
async def test_a_hybrid_host_without_the_devices_controller_uses_v2_for_devices(site, homes):
    hide = "umount /sys/fs/cgroup/devices"
    (membership,) = launch_from(homes, site, {"memory": "64M"}, first=hide)
    assert re.search(r"^0::.*/asynccontainer-", membership, re.MULTILINE)
    assert re.search(r":memory:.*/home/asynccontainer-", membership)


async def test_a_host_without_cgroups_runs_nothing(site, homes):
    (refused,) = launch_from(homes, site, {}, first="umount --recursive /sys/fs/cgroup")
    assert refused.startswith("cannot restrict devices")
