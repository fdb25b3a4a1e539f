"""Output and events wait for room on the disk, and are never dropped in silence."""

import json
import subprocess
import sys

import pytest

from asynccontainer.client.blocking import Client
from asynccontainer.settings import sources
from tests.engine.test_log_limit import WIDE_PIPE
from tests.support.agents import kill_agent
from tests.support.gate import Watched

pytestmark = pytest.mark.needs_root("it mounts a file system")

WAITING = "its output is waiting for room on the disk"
LINES = 300_000
NUMBERS = "".join(f"{number}\n" for number in range(1, LINES + 1)).encode()


class SmallDisk:
    """An agent whose containers lie on a small file system, which one of them can fill."""

    def __init__(self, site, gate):
        self.site, self.gate = site, gate
        site.state_dir.mkdir(0o700)
        (site.state_dir / "start.lock").touch()
        (containers := site.state_dir / "containers").mkdir()
        script = 'mount -t tmpfs -o size=16m,mode=700 tmpfs "$0" && echo && exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["unshare", "--mount", "sh", "-c", script, containers]
        self._holder = site.own(subprocess.Popen(command, **pipes))
        assert self._holder.stdout.readline()
        self.client = Client(sources.gather(site.settings))
        self.start_agent()

    def start_agent(self):
        command = ["nsenter", "--mount", "--target", str(self._holder.pid)]
        command += self.site.command("agent")
        agent = subprocess.Popen(command, env=self.site.env, stdout=subprocess.PIPE)
        self.agent = self.site.own(agent)
        assert agent.stdout.readline() == b"ready\n"

    def launch(self, spec, name="box"):
        raw = json.dumps(spec).encode()
        self.client.submit(raw, "/", "spec", name=name, lifetime="kept")
        assert self.client.call("launched", ref=name)["state"] == "running"

    def fill(self):
        script = "cat /dev/zero > /big 2> /dev/null; hold full; exec sleep 600"
        self.launch(self.gate.spec(script, "full"), "filler")
        self.gate.open("full")

    def free(self):
        self.client.call("remove", ref="filler", force=True)

    def until_waiting(self):
        for status in self.client.changes("box"):
            if status["message"] == WAITING:
                return
        pytest.fail(f"it never waited: {status}")

    def output(self, stream="stdout"):
        return b"".join(data for kind, data in self.client.logs("box") if kind == stream)


@pytest.fixture
def disk(site, gate):
    disk = SmallDisk(site, gate)
    yield disk
    for status in disk.client.call("containers", all=True):
        disk.client.call("remove", ref=status["id"], force=True)


@pytest.mark.parametrize("tty", [False, True], ids=["pipes", "terminal"])
def test_the_writer_waits_for_room_and_the_status_says_so(disk, gate, site, tty):
    disk.launch(gate.spec(f"hold a; seq {LINES}; mark printed; hold b", "a", "b", tty=tty))
    disk.fill()
    gate.open("a")
    disk.until_waiting()
    kill_agent(site, disk.agent)
    disk.start_agent()
    disk.until_waiting()
    assert gate.marks == []
    disk.free()
    gate.open("b")
    status = disk.client.call("wait", ref="box")
    assert (status["exit_code"], status["message"]) == (0, None)
    assert disk.output().replace(b"\r", b"") == NUMBERS


def test_an_attached_client_says_what_the_output_waits_for(disk, gate, site):
    client = site.popen("launch", site.spec_file(gate.spec(f"hold a; hold b; seq {LINES}", *"ab")))
    gate.open("a")
    disk.fill()
    reader = site.own(subprocess.Popen(["wc", "-c"], stdin=client.stdout, stdout=subprocess.PIPE))
    gate.open("b")
    assert WAITING in client.stderr.readline().decode()
    disk.free()
    assert (client.wait(), int(reader.stdout.read())) == (0, len(NUMBERS))


def test_a_container_that_ends_on_a_full_disk_keeps_its_last_words(disk, gate):
    script = "hold a; head -c 60000 /dev/zero; hold b; head -c 65000 /dev/zero | tee /dev/stderr"
    disk.launch(gate.spec(f"{script}; exit 3", "a", "b"))
    disk.fill()
    gate.open("a")
    gate.open("b")
    status = disk.client.call("wait", ref="box")
    assert (status["exit_code"], status["message"]) == (3, None)
    assert (len(disk.output()), len(disk.output("stderr"))) == (125_000, 65_000)


@pytest.mark.parametrize("ending", ["stop", "kill", "timeout", "rm"])
def test_a_waiting_writer_can_be_ended_and_what_it_wrote_is_kept(disk, gate, site, ending):
    # Each line is reported once its write has returned.
    script = "hold a; i=0; while i=$((i + 1)); do printf '%0999d\\n' $i; mark $i; done"
    disk.launch(gate.spec(script, "a", timeout=5 if ending == "timeout" else None))
    disk.fill()
    gate.open("a")
    disk.until_waiting()
    if ending == "rm":
        assert site.cli("rm", "-f", "box").returncode == 0
        assert [each["name"] for each in disk.client.call("containers", all=True)] == ["filler"]
        return
    if ending != "timeout":
        assert site.cli(ending, "box").returncode == 0
    status = disk.client.call("wait", ref="box")
    assert status["reason"] == {"stop": "stopped", "kill": "signaled"}.get(ending, ending)
    assert "lost" not in (status["message"] or "")
    lines = [int(line) for line in disk.output().splitlines()]
    assert lines == list(range(1, len(lines) + 1))
    assert len(lines) >= int(gate.marks[-1])


@pytest.mark.parametrize("ending", ["room", "stop", "kill"])
def test_last_output_beyond_the_reserve_waits_too_and_is_counted_if_it_cannot(
    disk, gate, site, ending
):
    disk.launch(gate.spec(f"hold a; {WIDE_PIPE}", "a", stop_grace=0.1))
    init = Watched(disk.client.call("status", ref="box")["pid"])
    disk.fill()
    gate.open("a")
    init.wait()
    disk.until_waiting()
    assert site.cli("exec", "box", "true").returncode == 125
    disk.free() if ending == "room" else site.cli(ending, "box")
    status = disk.client.call("wait", ref="box")
    assert (status["reason"], status["exit_code"]) == ("exited", 3)
    lost = (1 << 20) - len(disk.output())
    if ending == "room":
        assert (lost, status["message"]) == (0, None)
    else:
        assert status["message"].startswith(f"{lost} bytes of output were lost")


EVENTS = """
import asyncio, contextlib, pathlib, sys
from asynccontainer.auth.principal import ROOT
from tests.engine.test_journal import note, numbers, opened

async def main(disk):
    journal = opened(disk / "events", 5000)
    with contextlib.suppress(OSError), open(disk / "big", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    note(journal, 500)
    journal.close()
    journal = opened(disk / "events", 5000)  # The reserve has outlived an engine, and runs out.
    assert 5500 < len(await numbers(journal)) < 10500
    (disk / "big").unlink()
    listener = journal.read(0, follow=True, principal=ROOT)
    assert [(await anext(listener)).number for _ in range(10500)] == list(range(1, 10501))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


def test_no_event_is_lost_to_a_full_disk(tmp_path, pytestconfig):
    script = 'mount -t tmpfs -o size=4m tmpfs "$1" && exec "$0" -c "$2" "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, tmp_path, EVENTS]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
