"""Engines that share a lease directory."""

import copy
import fcntl
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import msgspec
import pytest

from asynccontainer import Error
from asynccontainer.gpu.leases.leases import Leases
from asynccontainer.gpu.leases.records import MOST_ENTRIES, LeaseKey, LeaseRecord
from asynccontainer.linux.process import identify
from tests.gpu.harness import admitted, ask, hold, pool

RIVAL = """
import asyncio, os, sys
from pathlib import Path
from asynccontainer.gpu.leases.leases import Leases

async def main(folder):
    woken = asyncio.Event()
    leases = Leases(folder / "leases", str(os.getpid()), woken.set)
    for turn in range(100):
        while True:
            woken.clear()
            if await leases.claim(str(turn), lambda held: list({"GPU-0"} - held)):
                break
            await woken.wait()
        (folder / "in use").mkdir()
        await asyncio.sleep(0)
        (folder / "in use").rmdir()
        leases.release(str(turn))

sys.stdin.read()
asyncio.run(main(Path(sys.argv[1])))
"""


@pytest.fixture
def leases(tmp_path):
    (tmp_path / "leases").mkdir()
    return tmp_path / "leases"


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_each_sees_the_others_holders_and_is_woken_by_its_release(start, driver):
    one, other = start(), start()
    first, second = await hold(one), await hold(other)
    assert first.gpus + second.gpus == driver.uuids
    assert [gpu.containers for gpu in await pool(one)] == [[first.id], [second.id]]
    waiter, waiting = await ask(other)
    assert waiting
    await one.release(first)
    assert await admitted(other, waiter) == driver.uuids[:1]


@pytest.mark.parametrize("act", ["tie", "release"])
async def test_a_change_of_our_own_hides_none_that_came_with_it(leases, act):
    woken = []
    with (
        closing(Leases(leases, "ours", lambda: woken.append(True))) as ours,
        closing(Leases(leases, "theirs", lambda: None)) as theirs,
    ):
        await theirs.claim("a", lambda full: ["GPU-0"])
        await ours.claim("b", lambda full: ["GPU-1"])
        woken.clear()
        theirs.release("a")
        ours.tie("b", ["GPU-1"], os.getpid()) if act == "tie" else ours.release("b")
        assert woken
        assert set(ours.loads) == ({"GPU-1"} if act == "tie" else set())


def test_processes_that_race_for_one_gpu_take_turns(tmp_path):
    command = [sys.executable, "-c", RIVAL, tmp_path]
    rivals = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(3)]
    try:
        for rival in rivals:
            rival.stdin.close()
        assert [rival.wait(60) for rival in rivals] == [0, 0, 0]
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert os.listdir(tmp_path / "leases") == []


async def test_a_lease_outlives_its_engine_until_the_container_ends(start, driver, process, leases):
    one, other = start(), start()
    running, unstarted = await hold(one), await hold(one)
    await one.isolate(running, process.pid)
    await one.close()
    assert (await hold(other)).gpus == unstarted.gpus
    waiter, waiting = await ask(other)
    assert waiting
    process.kill()
    assert await admitted(other, waiter) == running.gpus
    assert not list(leases.glob(f"*{running.id}*"))


async def test_a_live_engine_keeps_its_lease_until_it_has_cleaned_up(start, process):
    one = start()
    await one.isolate(await hold(one, 2), process.pid)
    process.kill()
    process.wait()
    assert (await ask(start()))[1]


async def test_release_is_safe_twice_and_keeps_what_was_really_held(start, driver, process, leases):
    isolator = start()
    ran, never_ran = await hold(isolator), await hold(isolator)
    await isolator.isolate(ran, process.pid)
    for each in (ran, never_ran) * 2:
        await isolator.release(each)
    assert (ran.gpus, never_ran.gpus, os.listdir(leases)) == (driver.uuids[:1], [], [])


async def test_recovery_keeps_every_reservation_until_release(start, driver, process, leases):
    before = start(engine_id="same")
    alive, dead = copy.deepcopy([await hold(before), await hold(before)])
    await before.close()
    shutil.rmtree(leases)

    after, alive.pid = start(engine_id="same"), process.pid
    await after.recover([alive, dead])
    waiter, waiting = await ask(after)
    assert waiting
    assert (await ask(start(), {"devices": alive.gpus}))[1]
    await after.release(dead)
    assert await after.admit(waiter, set()) is None
    assert waiter.gpus == driver.uuids[1:]


async def test_a_lease_from_before_a_reboot_is_free(start, leases, driver):
    one = start()
    await hold(one)
    [lease] = leases.glob("*.json")
    record = json.loads(lease.read_text())
    await one.close()
    record["boot"] = record["engine"][0] = "another boot"
    lease.write_text(json.dumps(record))
    torn = leases / f"{driver.uuids[1]}.engine.container.json"
    torn.touch()
    os.utime(torn, (0, 0))
    assert (await hold(start(), 2)).gpus == driver.uuids
    assert not lease.exists()


@pytest.mark.parametrize(
    "change", [b"", b"\xff{", b"[" * 9999, {"version": 2}, {"pid_namespace": 1}], ids=range(5)
)
async def test_a_record_that_cannot_be_checked_holds_its_gpu_and_is_named(start, leases, change):
    one, other = start(), start()
    await hold(one)
    [lease] = leases.glob("*.json")
    if isinstance(change, dict):
        change = json.dumps(json.loads(lease.read_text()) | change | {"engine": None}).encode()
    await one.close()
    lease.write_bytes(change)
    waiter, waiting = await ask(other, 2)
    assert str(lease) in waiting.message
    lease.unlink()
    assert len(await admitted(other, waiter)) == 2


async def test_an_engine_mends_its_own_records(start, leases):
    one = start()
    await hold(one)
    [lease] = leases.glob("*.json")
    whole = lease.read_bytes()
    for damage in (lambda: lease.write_text("rubbish"), lambda: shutil.rmtree(leases)):
        damage()
        await pool(one)
        assert lease.read_bytes() == whole


async def test_planted_links_and_fifos_are_never_followed(start, leases, driver, tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("precious")
    (leases / ".mine.draft").symlink_to(victim)
    (leases / f"{driver.uuids[0]}.a.b.json").symlink_to(victim)
    os.mkfifo(leases / f"{driver.uuids[1]}.a.b.json")
    isolator = start(engine_id="mine")
    await isolator.recover([])
    assert (await hold(isolator, 2)).gpus == driver.uuids
    assert victim.read_text() == "precious"


async def test_no_lock_on_the_directory_or_on_a_lease_stalls_an_engine(start, leases, driver):
    await hold(start())
    [lease] = leases.iterdir()
    locks = [os.open(path, os.O_RDONLY) for path in (leases, lease)]
    for lock in locks:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert (await hold(start())).gpus == driver.uuids[1:]
    for lock in locks:
        os.close(lock)


async def test_a_flooded_directory_fails_the_request_and_grants_nothing(start, leases):
    for number in range(MOST_ENTRIES + 1):
        (leases / str(number)).touch()
    with pytest.raises(Error, match="over 4096 files"):
        await ask(start())


async def test_a_directory_where_anybody_could_remove_a_lease_is_refused(start, leases):
    leases.chmod(0o777)
    with pytest.raises(Error, match=r"other users could remove them\n.* -m 1777"):
        await ask(start())


async def test_a_full_disk_grants_nothing_and_loses_nothing(start, leases, driver, process):
    isolator = start()
    holder = await hold(isolator)
    before = {file: file.read_bytes() for file in leases.iterdir()}
    with full_disk():
        with pytest.raises(Error, match="cannot keep GPU leases"):
            await ask(isolator)
        with pytest.raises(Error, match="cannot keep GPU leases"):
            await isolator.isolate(holder, process.pid)
        assert {file: file.read_bytes() for file in leases.iterdir()} == before
        await isolator.release(holder)
    assert (await hold(isolator, 2)).gpus == driver.uuids


async def test_a_dead_lease_that_comes_back_during_a_claim_is_not_removed(leases):
    """Its engine restarts and grants the same container the same GPU, while the other stalls."""
    key = LeaseKey("GPU-0", "restarted", "queued")
    (leases / key.name).write_bytes(msgspec.json.encode(LeaseRecord.whole(None, None)))
    revived = msgspec.json.encode(LeaseRecord.whole(identify(os.getpid()), None))

    def choose(held):
        (leases / key.name).write_bytes(revived)
        return list({key.uuid} - held)

    with closing(Leases(leases, "stalled", lambda: None)) as stalled:
        assert await stalled.claim("rival", choose) == []
    assert os.listdir(leases) == [key.name]
