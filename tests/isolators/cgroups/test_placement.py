"""Where cgroups go, and that all of them go away."""

import signal
import subprocess
from pathlib import Path

import anyio
import pytest

from asynccontainer.isolators import Host
from asynccontainer.isolators.cgroups.isolator import CgroupIsolator
from asynccontainer.settings import Settings
from asynccontainer.spec import parse_spec
from tests.isolators.cgroups.inspection import MIB, cgroups_of, touch
from tests.support.site import launch, run, sh
from tests.support.workloads import bare_workload

pytestmark = pytest.mark.needs_root("it makes or changes cgroups itself")

SLEEPER = sh("exec sleep 600", resources={"memory": "64M"})


@pytest.fixture
def sleep_in():
    """Starts a process of the test in the given cgroups."""
    processes = []

    def start(*directories):
        processes.append(process := subprocess.Popen(["sleep", "600"]))
        for directory in directories:
            (directory / "cgroup.procs").write_text(str(process.pid))
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_parents_that_were_made_go_with_the_last_container(site):
    parent = site.settings["cgroup_parent"] + "/a b/c"
    async with site.engine(cgroup_parent=parent) as engine:
        status = await launch(engine, SLEEPER)
        directories = cgroups_of(status.pid)
    assert all(
        str(directory.parent).endswith(parent) and directory.exists() for directory in directories
    )
    async with site.engine() as engine:  # With another parent.
        await engine.stop(status.id)
        assert not any(directory.exists() for directory in directories)
    assert not any(directory.parent.parent.exists() for directory in directories)


async def test_a_parent_that_another_engine_removes_is_made_again(site):
    parent = site.settings["cgroup_parent"] + "/shared"
    async with site.sibling().engine(cgroup_parent=parent) as later:
        async with site.engine(cgroup_parent=parent) as maker:
            for engine in (maker, later):
                assert (await run(engine, sh("true"))).exit_code == 0
        assert (await run(later, sh("true", resources={"pids": 9}))).exit_code == 0


async def test_recovery_destroys_its_own_orphans_and_nobody_elses(site, sleep_in):
    async with site.engine() as engine:
        status = await launch(engine, SLEEPER)
    directories = cgroups_of(status.pid)
    orphans = [each.with_name(each.name.replace(status.id, "0" * 12)) for each in directories]
    externals = [each.with_name(f"asynccontainer-{'f' * 12}-{'0' * 12}") for each in directories]
    for directory in (*orphans, *externals, *(each / "inner" for each in orphans)):
        directory.mkdir()
    orphan, external = sleep_in(*(each / "inner" for each in orphans)), sleep_in(*externals)

    async with site.engine(cgroup_parent=site.settings["cgroup_parent"] + "/new") as engine:
        assert not any(directory.exists() for directory in orphans)
        assert orphan.wait() == -signal.SIGKILL
        assert external.poll() is None
        assert (await engine.status(status.id)).state == "running"
        external.kill()
        external.wait()
        for directory in externals:
            directory.rmdir()


async def test_cleanup_kills_whatever_else_is_in_the_cgroups(site, sleep_in):
    async with site.engine() as engine:
        status = await launch(engine, SLEEPER)
        directories = cgroups_of(status.pid)
        guests = [sleep_in(*directories) for _ in range(3)]
        await engine.stop(status.id)
        assert not any(directory.exists() for directory in directories)
    assert [guest.wait() for guest in guests] == [-signal.SIGKILL] * 3


def bare_isolator(site, state):
    settings = Settings(
        state_dir=site.state_dir, lease_dir=site.path, cgroup_parent=site.settings["cgroup_parent"]
    )
    return CgroupIsolator(
        Host(
            detach=None,
            quota=None,
            settings=settings,
            engine_id="bare",
            folder=site.path,
            state=state,
            checkpoint=anyio.lowlevel.checkpoint,
            wake=None,
            start_soon=None,
        )
    )


def sleeper(site):
    spec = parse_spec(SLEEPER)
    return bare_workload("1" * 12, spec, site.path)


def directories_in(plan):
    return [Path(each) for each in (*plan.cgroups_v1, plan.cgroup_v2) if each]


async def test_cleanup_finds_the_cgroups_of_a_prepare_that_was_never_recorded(site):
    state = {}
    directories = directories_in(await bare_isolator(site, state).prepare(sleeper(site)))
    assert directories
    successor, workload = bare_isolator(site, state), sleeper(site)
    await successor.recover([workload])
    for _ in range(2):
        await successor.cleanup(workload)
        assert not any(directory.exists() for directory in directories)
    await successor.close()


async def test_usage_counts_cpu_memory_and_processes(site):
    isolator, workload = bare_isolator(site, {}), sleeper(site)
    directories = directories_in(await isolator.prepare(workload))
    join = "".join(f"echo $$ > {directory}/cgroup.procs; " for directory in directories)
    command = ["sh", "-c", f"{join}{touch(32)}; sleep 600 & echo; wait"]
    async with await anyio.open_process(command) as process:
        await process.stdout.receive()
        workload.pid = process.pid
        usage = await isolator.usage(workload)
        await isolator.cleanup(workload)
    assert usage["pids"] == 2
    assert usage["cpu_seconds"] > 0
    assert 0 < usage["memory"] < 32 * MIB <= usage["memory_peak"]
    assert await isolator.usage(workload) == {}
    await isolator.close()
