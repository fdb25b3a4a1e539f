"""The log's limit, and the readers that hold a container up."""

import json
import os
import random
import re
import struct
import subprocess
import time
from contextlib import aclosing, closing

import pytest

from asynccontainer import Containerizer, connect
from asynccontainer.client.asynchronous import open_remote
from asynccontainer.client.blocking import Client
from asynccontainer.protocol.frames import new_id
from asynccontainer.runtime import logfile
from asynccontainer.runtime.supervisor import streams
from asynccontainer.settings import sources
from asynccontainer.spec import parse_spec
from tests.support.agents import kill_agent
from tests.support.gate import Watched
from tests.support.site import sh

GAP = rb"asynccontainer: up to (\d+) bytes of output are missing here, .* log_limit of 4 MiB\n"
MIB = 1 << 20
LINES = 3_000_000
# It enlarges its pipe (1031 is F_SETPIPE_SZ), fills that, and fails.
WIDE_PIPE = (
    """perl -e 'fcntl(STDOUT, 1031, 1 << 20); syswrite(STDOUT, "\\0" x (1 << 20))'; exit 3"""
)
NUMBERS = "".join(f"{number}\n" for number in range(1, LINES + 1)).encode()


@pytest.mark.anyio
async def test_an_attached_reader_gets_every_byte_across_a_restart(site):
    spec, id = parse_spec(sh(f"seq {LINES}", log_limit="4M")), new_id()
    async with site.engine() as engine:
        await engine.submit(spec, id=id, attached=True)
        chunks = engine.logs(id, follow=True, hold=True)
        first = await anext(chunks)
        await chunks.aclose()
    async with site.engine() as engine:
        assert (await engine.status(id)).state == "running"
        chunks = engine.logs(id, offset=first.offset, follow=True, hold=True)
        rest = [chunk.data async for chunk in chunks]
    assert b"".join([first.data, *rest]) == NUMBERS


def test_past_the_limit_the_start_and_the_end_are_kept_and_the_gap_is_marked(site):
    spec = site.spec_file(sh(f"seq {LINES}", log_limit="4M", name="box"))
    assert site.cli("launch", spec, text=False).stdout == NUMBERS
    (log,) = site.state_dir.glob("containers/*/log")
    assert log.stat().st_blocks * 512 < 4 * MIB + 100_000

    done = site.cli("logs", "box", stderr=subprocess.STDOUT, text=False)
    head, missing, tail = re.split(GAP, done.stdout)
    assert NUMBERS.startswith(head[:-1])
    assert NUMBERS.endswith(tail)
    assert len(head) > MIB / 5
    assert len(tail) > 2.9 * MIB
    assert 1 <= (len(head) + int(missing) + len(tail)) / len(NUMBERS) < 1.01

    whole = site.cli("logs", "box", text=False).stdout.splitlines()
    assert len(whole) == head.count(b"\n") + tail.count(b"\n")
    for lines in (2, *(tail.count(b"\n") + more for more in (-1, 0, 1, 50_000, LINES))):
        done = site.cli("logs", "--tail", lines, "box", text=False)
        assert done.stdout.splitlines() == whole[-lines:]
        assert bool(done.stderr) == (lines >= tail.count(b"\n"))


@pytest.mark.anyio
async def test_the_gap_is_told_to_those_whose_period_it_may_touch(site, gate):
    spec = gate.spec(f"seq {LINES}; echo held; hold a; echo late", "a", log_limit="4M")
    async with Containerizer(**site.settings) as engine:
        box = await engine.launch(spec)
        async with aclosing(box.logs(follow=True)) as chunks:
            while not (await anext(chunks)).data.endswith(b"held\n"):
                pass
        later = time.time()
        gate.open("a")
        await box.wait()
        assert [chunk.data async for chunk in box.logs(since=later)] == [b"late\n"]
        (gap,) = [chunk async for chunk in box.logs() if chunk.is_gap]
        assert gap in [chunk async for chunk in box.logs(since=gap.time)]
    async with connect(**site.settings) as engine:
        assert [chunk async for chunk in (await engine.get(box.id)).logs() if chunk.is_gap] == [gap]


def test_the_default_limit_keeps_more_than_the_first_release_did(site):
    size = 300_000_000
    assert site.cli("launch", "-d", site.spec_file(zeros(size, name="box"))).returncode == 0
    follower = site.popen("logs", "-f", "box")
    assert site.cli("wait", "box").returncode == 0  # The follower has not read yet.
    assert (count(follower.stdout), follower.stderr.read(), follower.wait()) == (size, b"", 0)


def test_a_follower_that_is_overtaken_is_told_and_holds_nothing_up(site, gate):
    spec = gate.spec(f"echo 0; hold a; seq {LINES}", "a", log_limit="4M", name="box")
    site.cli("launch", "-d", site.spec_file(spec))
    follower = site.popen("logs", "-f", "box", bufsize=0)
    assert follower.stdout.read(2) == b"0\n"
    gate.open("a")
    assert site.cli("wait", "box").returncode == 0
    printed, notices = follower.communicate()
    assert printed.endswith(NUMBERS[-MIB:])
    assert re.search(GAP, notices)


def zeros(size, **fields):
    return sh(f"head -c {size} /dev/zero", **fields)


def count(pipe):
    return sum(map(len, iter(lambda: pipe.read(MIB), b"")))


def until_blocked(site):
    """Wait until the only container's log has stopped at a reader's place."""
    (log,) = site.state_dir.glob("containers/*/log")
    with open(log, "rb") as file:
        ends = [0]
        while ends[-1] < MIB / 2 or ends[-5:] != ends[-1:] * 5:
            time.sleep(0.05)
            ends.append(logfile.read_extent(file.fileno()).end)


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_stalled_client_keeps_its_place_for_as_long_as_it_lives(site, gate, ending):
    agent = site.start_agent()
    spec = gate.spec(f"seq {LINES}; mark done", log_limit="4M", name="box")
    client = site.popen("launch", site.spec_file(spec), bufsize=0)
    first = client.stdout.read(1)
    until_blocked(site)
    site.cli("agent", "stop") if ending == "stopped" else kill_agent(site, agent)
    site.start_agent()
    # Another reader comes and goes, so the new agent restates the places.
    Client(sources.gather(site.settings)).call("logs", ref="box", tail=1, hold=True)
    if ending == "killed":
        with pytest.raises(subprocess.TimeoutExpired):  # An unknown reader's place would lapse.
            site.popen("wait", "box").wait(streams._HOLD_SECONDS + 1)
    assert gate.marks == []
    rest, errors = client.communicate()
    assert (first + rest == NUMBERS, errors, client.returncode) == (True, b"", 0)


@pytest.mark.parametrize("has_agent", [True, False], ids=["with an agent", "without"])
def test_a_dead_client_holds_nothing_up(site, has_agent):
    agent = site.start_agent()
    client = site.popen("launch", site.spec_file(zeros(20 * MIB, log_limit="4M", name="box")))
    client.stdout.read(1)
    until_blocked(site)
    init = Watched(json.loads(site.cli("ps", "--json").stdout)[0]["pid"])
    if not has_agent:
        kill_agent(site, agent)
    assert not init.has_ended()
    client.kill()
    assert init.has_ended(wait=streams._HOLD_SECONDS - 1)


def test_a_client_that_hangs_up_and_lives_on_holds_nothing_up(site):
    client = Client(sources.gather(site.settings))
    raw = json.dumps(zeros(20 * MIB, log_limit="4M")).encode()
    id = client.submit(raw, "/", "spec", name=None, lifetime="kept", attached=True)["id"]
    with closing(client.attach(id)) as items:
        while next(items)[0] != "stdout":
            pass
    assert client.call("wait", ref=id)["exit_code"] == 0


@pytest.mark.anyio
async def test_an_attached_client_may_read_in_pieces_and_through_restarts(site, gate):
    """Each attempt's output fits into its pipe, so no write of the container's ever blocks."""
    script = f"[ -e /again ] || hold a; : > /again; {WIDE_PIPE}"
    spec = parse_spec(gate.spec(script, "a", log_limit="4M", restart="on-failure:4"))
    async with open_remote(sources.gather(site.settings)) as agent:
        id = (await agent.submit(spec, id=new_id(), attached=True)).id
        await agent.launched(id)
        assert [chunk async for chunk in agent.logs(id, hold=True)] == []
        gate.open("a")
        async with aclosing(agent.changes(id)) as changes:
            while (await anext(changes)).restarts < 3:
                pass
        until_blocked(site)
        site.cli("agent", "stop")
        site.start_agent()
        chunks = [chunk.data async for chunk in agent.logs(id, follow=True, hold=True)]
    assert b"".join(chunks) == bytes(5 * MIB)


@pytest.mark.parametrize("ending", [("stop", "box"), ("kill", "box"), ("wait", "box")])
def test_a_container_that_waits_for_its_reader_can_be_ended(site, ending):
    timeout = 2 if ending[0] == "wait" else None
    spec = sh(f"exec seq {LINES}", log_limit="4M", name="box", timeout=timeout)
    client = site.popen("launch", site.spec_file(spec), bufsize=0)
    first = client.stdout.read(1)
    until_blocked(site)
    site.cli(*ending)
    assert site.cli("wait", "box").returncode in (124, 137, 143)
    rest, errors = client.communicate()
    assert NUMBERS.startswith(first + rest)
    assert b"missing" not in errors


def read_all(file):
    read, offset = [], 0
    while offset < logfile.read_extent(file).end:
        records, offset = logfile.read_records(file, offset)
        read += records
    return read


def append_some(file, capacity, chance, many):
    log = logfile.LogWriter(file, capacity)
    sizes = [1, 99, 70_000, logfile.MAX_DATA]
    written = [chance.randbytes(chance.choice(sizes)) for _ in range(many)]
    for data in written:
        log.append(logfile.STDOUT, data)
    return written


@pytest.mark.parametrize("seed", range(5))
def test_the_log_gives_back_its_first_and_its_last_records_whole(tmp_path, seed):
    chance = random.Random(seed)
    capacity, written = 4 * MIB + chance.randrange(1000), []
    with open(tmp_path / "log", "w+b") as file:
        for _attempt in range(4):
            written += append_some(file.fileno(), capacity, chance, 40)
        read = read_all(file.fileno())
    head = [record.data for record in read if record.end <= capacity // 8]
    tail = [record.data for record in read[len(head) :]]
    assert head
    assert (head, tail) == (written[: len(head)], written[-len(tail) :])
    assert sum(map(len, head + tail)) > capacity - 3 * logfile.LARGEST - 5000


def write_as_released(file, capacity, pieces):
    """The format of release 0.1.0: a front, and a ring with no head."""
    end = 0
    for data in pieces:
        record = struct.pack("<3sBIQQ", b"\xacLG", 1, len(data), 0, end) + data
        room = capacity - end % capacity
        os.pwrite(file, record[:room], 24 + end % capacity)
        os.pwrite(file, record[room:], 24)
        end += len(record)
    os.pwrite(file, struct.pack("<3Q", capacity, end, end), 0)


@pytest.mark.parametrize("pieces", [10, 100], ids=["short", "wrapped"])
def test_a_log_of_the_first_release_is_read_and_continued(tmp_path, pieces):
    chance = random.Random(0)
    written = [chance.randbytes(100_000) for _ in range(pieces)]
    with open(tmp_path / "log", "w+b") as file:
        write_as_released(file.fileno(), 4 * MIB, written)
        for more in (0, 10):
            written += append_some(file.fileno(), 4 * MIB, chance, more)
            read = [record.data for record in read_all(file.fileno())]
            assert read == written[-len(read) :]
            assert read == written or sum(map(len, read)) > 3.4 * MIB
