"""A container's CPUs, and its weight on them."""

import json
import os
from pathlib import Path

import pytest

from asynccontainer.errors import SpecError
from asynccontainer.spec import parse_spec
from tests.support.registry import require
from tests.support.site import ONLY_V2, run, sh
from tests.support.team import Team

WEIGHT, DEFAULT = ("cpu.weight", 100) if ONLY_V2 else ("cpu.shares", 1024)


@pytest.mark.needs_cgroup("cpu", "cpuset")
async def test_a_container_keeps_to_its_cpus_and_has_its_weight(site):
    last = max(os.sched_getaffinity(0))
    script = (
        "taskset -pc 0-1023 $$ >/dev/null; grep Cpus_allowed_list /proc/self/status;"
        f"cat /sys/fs/cgroup/{'' if ONLY_V2 else 'cpu/'}{WEIGHT}"
    )
    async with site.engine() as engine:
        result = await run(engine, sh(script, resources={"cpuset": last, "cpu_shares": 512}))
        beyond = await run(engine, sh("true", resources={"cpuset": f"{last}-{last + 1}"}))
    assert result.stdout.decode().split()[1:] == [str(last), str(DEFAULT // 2)], result.stderr
    assert f"CPUs {last + 1}, which containers may not use" in beyond.status.message


@pytest.mark.needs_root("it makes accounts")
def test_a_members_shares_weigh_only_among_that_members_containers(tmp_path):
    require("setpriv")
    team = Team(tmp_path)
    try:
        team.serve()
        spec = sh(
            "exec sleep 600",
            resources={"cpu_shares": 10240, "cpuset": min(os.sched_getaffinity(0))},
        )
        done = team.alice.cli("launch", "-d", "-", input=json.dumps(spec))
        assert done.returncode == 0, done.stderr
        [own] = [
            each
            for each in team.cgroups()
            if each.name.endswith(done.stdout.strip()) and Path(each, WEIGHT).exists()
        ]
        assert own.parent.name == str(team.alice.uid)
        weights = [int(Path(each, WEIGHT).read_text()) for each in (own, *own.parents[:2])]
        assert weights == [10 * DEFAULT, DEFAULT, DEFAULT]
    finally:
        assert team.close() == []


@pytest.mark.parametrize("cpuset", ["", "3-1", "0,", "a", "-1", "0-99999", True, [0]])
def test_a_bad_list_of_cpus_is_refused(cpuset):
    with pytest.raises(SpecError, match="CPUs by number"):
        parse_spec(sh("true", resources={"cpuset": cpuset}))
