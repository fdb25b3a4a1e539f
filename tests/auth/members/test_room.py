"""Members leave room for each other and for root: memory, pids, CPU time and the disk."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from asynccontainer.isolators.cgroups.members import pool_memory
from asynccontainer.protocol.frames import new_id
from asynccontainer.scheduler.policy import MOST_PASSES
from tests.auth.members.test_quotas import Root, launch, states
from tests.isolators.cgroups.inspection import IS_V2, MIB, cgroup_of, touch
from tests.support.agents import kill_agent
from tests.support.gate import Gate
from tests.support.registry import require
from tests.support.site import init_of, sh

GIB = 1 << 30
FORK_BOMB = "(while :; do sleep 600 & done) 2> /dev/null; echo full; exec sleep 600"
# A log wraps at half of the space that was free at its start, so the layer takes most of it first.
FLOOD = "head -c 32M /dev/zero > /big; cat /dev/zero"


@pytest.fixture
def root(team):
    return Root({"socket": team.socket})


def idle(**resources):
    return sh("exec sleep 600", resources=resources)


def hold(mebibytes):
    """A shell command that leaves a process with that much memory, once it has all of it."""
    return f"dd if=/dev/zero bs={mebibytes}M count=1 status=none | (head -c1; exec sleep 600)"


def holder(mebibytes, **resources):
    return sh(hold(mebibytes), resources=resources)


def until_output(root, status, size=1):
    chunks, output = root.logs(status["id"], follow=True), b""
    for _, data in chunks:
        if len(output := output + data) >= size:
            break
    chunks.close()
    assert len(output) >= size, root.call("status", ref=status["id"])
    return status


def state(root, status):
    return root.call("status", ref=status["id"])["state"]


def roots(root, spec):
    return root.call("launched", ref=root.call("submit", id=new_id(), spec=spec)["id"])


def shrink_host(team, root, controller, value):
    """Limit the test's own cgroup parent, which the engine then takes for the whole host."""
    status = roots(root, idle(memory="1G", pids=100))
    parent = cgroup_of(status["pid"], controller).parent
    assert parent.name == team.cgroup
    memory = ["memory.max"] if IS_V2 else ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    for name in memory if controller == "memory" else ["pids.max"]:
        (parent / name).write_text(str(value))
    return status


def reload(team, agent, config):
    team.config.write_text(config)
    agent.send_signal(signal.SIGHUP)
    next(line for line in agent.stderr if b"reloaded" in line)


def cpu_cap(folder):
    text = (folder / ("cpu.max" if IS_V2 else "cpu.cfs_quota_us")).read_text().split()[0]
    return None if text in ("max", "-1") else int(text) / 100_000


@pytest.mark.parametrize(("total", "left"), [(0.5, 0.25), (2, 0.5), (40, 4), (1024, 16)])
def test_the_pool_leaves_the_host_some_of_its_memory(total, left):
    assert pool_memory(int(total * GIB)) == (total - left) * GIB


def test_quotas_bind_a_members_containers_together_though_they_state_no_cap(team, root):
    team.serve('[quotas.default]\nmemory = "96M"\npids = 20\ncpus = 0.5\n')
    [first] = launch(team.alice, holder(24))
    until_output(root, first)
    assert cpu_cap(cgroup_of(first["pid"], "cpu").parent) == 0.5
    [second] = launch(team.alice, sh(f"exec {touch(80)}", resources={"memory": "90M"}))
    ended = root.until(second, "terminated", "alice's quota (memory = 96 MiB)")
    assert (ended["reason"], state(root, first)) == ("oom", "running")

    bomb = until_output(root, *launch(team.alice, sh(FORK_BOMB)))
    assert int((cgroup_of(first["pid"], "pids").parent / "pids.current").read_text()) <= 20
    [bobs] = launch(team.bob, sh(f"exec {touch(80)}"))
    assert root.until(bobs, "terminated")["exit_code"] == 0
    [late] = launch(team.alice, sh("true"))
    root.until(late, "queued", "of their 20 pids")
    root.stop(bomb)
    assert root.until(late, "terminated")["exit_code"] == 0


def test_the_member_who_fills_the_pool_is_the_victim_and_not_the_largest_process(team, root):
    team.serve()
    roots_own = shrink_host(team, root, "memory", 800 * MIB)
    modest = until_output(root, *launch(team.alice, holder(80)))
    gate = Gate(team.bob.path / "gate")
    script = f"for n in $(seq 11); do {hold(20)} & done; hold more; while :; do {hold(20)} & done"
    spec = gate.spec(script, "more")
    team.bob.give(gate.path)
    greedy = until_output(root, *launch(team.bob, spec), 11)
    # The look that follows the last report may still be to come, and no event tells of it.
    score = Path(f"/proc/{greedy['pid']}/oom_score_adj")
    while not IS_V2 and score.read_text() != "999\n":
        assert state(root, greedy) == "running"
    gate.open("more")
    ended = root.until(greedy, "terminated", "members' containers had used up their 400 MiB")
    assert ended["reason"] == "oom"
    assert [state(root, each) for each in (modest, roots_own)] == ["running", "running"]


def test_a_fork_bomb_leaves_pids_for_other_members_and_for_root(team, root):
    team.serve()
    shrink_host(team, root, "pids", 120)
    for person in (team.alice, team.carol):
        until_output(root, *launch(person, sh(FORK_BOMB)))
    twenty = sh("for n in $(seq 20); do sleep 600 & done")
    for status in (*launch(team.bob, twenty), roots(root, twenty)):
        assert root.until(status, "terminated")["exit_code"] == 0


def test_members_have_equal_cpu_weight_however_many_containers_they_run(team, root):
    team.serve()
    statuses = launch(team.alice, idle(), idle(cpus=1)) + launch(team.bob, idle())
    first, second, bobs = (cgroup_of(each["pid"], "cpu").parent for each in statuses)
    assert first == second != bobs
    assert first.parent == bobs.parent
    assert first.parent.parent == cgroup_of(roots(root, idle())["pid"], "cpu").parent
    weight = "cpu.weight" if IS_V2 else "cpu.shares"
    assert (first / weight).read_text() == (bobs / weight).read_text()


@pytest.mark.parametrize(
    ("key", "quota", "part", "over", "words"),
    [
        ("cpus", 0.3, 0.1, 0.4, "(cpus = 0.3): it needs 0.1 CPUs, with 0.3 in use"),
        ("memory", 96 * MIB, "32M", "97M", "(memory = 96 MiB): it needs 32 MiB of memory, with 96"),
        ("pids", 30, 10, 31, "(pids = 30): it needs 10 pids, with 30 in use"),
    ],
)
def test_stated_caps_wait_for_room_in_a_quota_or_fail_at_once(
    team, root, key, quota, part, over, words
):
    config, budget = f"[quotas.default]\n{key} = {quota}\n", ("--resources", "cpus:0.4;mem:128")
    agent = team.serve(config, *budget)
    statuses = launch(team.alice, idle(**{key: over}), *[idle(**{key: part})] * 4, idle())
    never, first, _, _, waits, _ = statuses
    assert states(statuses) == ["refused", "running", "running", "running", "queued", "running"]
    assert f"can never fit alice's quota ({key} = " in never["message"]
    kill_agent(team, agent)
    team.serve(config, *budget)
    root.until(waits, "queued", f"waiting for room in alice's quota {words}")
    assert states(launch(team.bob, idle(**{key: part}))) == ["running"]
    root.stop(first)
    root.until(waits, "running")


def test_a_members_small_requests_do_not_starve_its_large_one(team, root):
    team.serve("[quotas.default]\ncpus = 1\n")
    first, large = launch(team.alice, idle(cpus=0.1), idle(cpus=1))
    *passed, last = launch(team.alice, *[idle(cpus=0.1)] * (MOST_PASSES + 1))
    assert "an earlier, larger request comes first" in last["message"]
    for status in (first, *passed):
        root.stop(status)
    root.until(large, "running")


def test_a_reload_moves_the_kernels_limits_and_kills_nothing(team, root):
    agent = team.serve('[quotas.default]\nmemory = "256M"\ncpus = 2\npids = 50\n')
    small, large = launch(team.alice, idle(cpus=1), holder(100))
    until_output(root, large)
    cpu, memory, pids = (cgroup_of(small["pid"], name) for name in ("cpu", "memory", "pids"))
    limit = memory.parent / ("memory.max" if IS_V2 else "memory.limit_in_bytes")

    reload(team, agent, '[quotas.default]\nmemory = "64M"\ncpus = 0.5\npids = 40\n')
    assert state(root, large) == "running"
    assert (cpu_cap(cpu.parent), (pids.parent / "pids.max").read_text()) == (0.5, "40\n")
    assert int(limit.read_text()) == 256 * MIB
    [late] = launch(team.alice, sh("true"))
    root.until(late, "queued", "no room in alice's quota (memory = 64 MiB)")
    root.stop(large)
    assert int(limit.read_text()) == 64 * MIB
    assert root.until(late, "terminated")["exit_code"] == 0

    reload(team, agent, "")
    assert state(root, small) == "running"
    assert (cpu_cap(cpu.parent), cpu_cap(cpu)) == (None, 1)
    assert root.until(*launch(team.alice, sh(touch(300))), "terminated")["exit_code"] == 0


def test_an_orphan_among_a_members_cgroups_is_destroyed(team, root):
    agent = team.serve()
    [status] = launch(team.alice, idle())
    own = cgroup_of(status["pid"], "pids")
    orphan = own.with_name(own.name.replace(status["id"], new_id()))
    orphan.mkdir()
    process = team.own(subprocess.Popen(["sleep", "600"]))
    (orphan / "cgroup.procs").write_text(str(process.pid))
    kill_agent(team, agent)
    team.serve()
    assert process.wait(60) == -signal.SIGKILL
    assert not orphan.exists()
    assert init_of(root.call("status", ref=status["id"])).is_running()


@pytest.mark.parametrize("script", ["cat /dev/zero > /big", "fallocate -l 1G /big", FLOOD])
def test_a_members_layer_and_log_leave_root_its_reserved_blocks(team, root, script):
    require("mkfs.ext4")
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("needs loop devices")
    disk = team.path / "disk"
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "25", disk, "64M"], check=True)
    team.state_dir.mkdir()
    subprocess.run(team.inside("mount", "-o", "loop", disk, team.state_dir), check=True)
    subprocess.run(team.inside("chmod", "700", team.state_dir), check=True)
    agent = team.serve()
    try:
        [filler] = launch(team.alice, sh(script))
        if script == FLOOD:
            root.until(filler, "running", "waiting for room on the disk")
        else:
            assert root.until(filler, "terminated")["exit_code"] == 1
        writer = roots(root, sh("head -c 8M /dev/zero > /file && sync /file"))
        assert root.until(writer, "terminated")["exit_code"] == 0
    finally:
        for status in root.call("containers", all=True):
            root.call("remove", ref=status["id"], force=True)
        agent.terminate()
        agent.wait()


def test_more_memory_than_the_pool_has_is_refused_at_once(team, root):
    team.serve()
    shrink_host(team, root, "memory", 800 * MIB)
    done = team.alice.cli("launch", "-", input=json.dumps(sh("true", resources={"memory": "401M"})))
    assert "members' containers have 400 MiB in all" in done.stderr
    [fits] = launch(team.alice, sh("true", resources={"memory": "400M"}))
    assert root.until(fits, "terminated")["exit_code"] == 0
