"""Execs and input, on the supervisor's own line."""

import asyncio
import os
from contextlib import aclosing

import anyio
import psutil
import pytest

from asynccontainer.protocol.frames import new_id
from asynccontainer.runtime import protocol
from asynccontainer.spec import parse_spec
from asynccontainer.spec.execs import parse_exec
from tests.support.site import init_of, launch, output, sh

pytestmark = pytest.mark.anyio

MIB = 1 << 20
IDENTITY = (
    "ls -l /proc/self/ns | grep -o '[a-z_]*:.*]'; cat /proc/self/limits; "
    # On v1, an exec is in a child of the container's memory cgroup.
    "sed 's|/exec$|/|' /proc/self/cgroup; "
    "grep -E '^(Cap|Seccomp|NoNewPrivs|Uid|Gid|Groups|SigBlk|SigIgn|Umask)' /proc/self/status; "
    "ls /proc/$$/fd; readlink /proc/$$/fd/0; pwd; env | sort"
)


@pytest.fixture
async def engine(site):
    async with site.engine() as engine:
        yield engine


async def hear(line):
    await anyio.wait_readable(line)
    return protocol.receive(line, 3)


async def execute(engine, id, command, **options):
    with await engine.exec(id, parse_exec({"command": command, **options})) as line:
        started = await hear(line)
        assert started["kind"] == "started", started
        ended = await hear(line)
        files = dict(zip(started["names"], started["descriptors"], strict=True))
        text = os.read(files.get("stdout") or files["terminal"], MIB).decode()
        for file in files.values():
            os.close(file)
    return ended, text


def commands(status):
    found = psutil.Process(status.pid).children(recursive=True)
    return sorted(" ".join(each.cmdline()) for each in found)


@pytest.mark.parametrize("user", [None, "65534:65534"])
async def test_an_exec_is_confined_exactly_as_the_command_is(engine, user):
    box = await launch(engine, sh(f"{IDENTITY}; echo end; exec sleep 600", user=user))
    expected = b""
    async with aclosing(engine.logs(box.id, follow=True)) as chunks:
        while not expected.endswith(b"end\n"):
            expected += (await anext(chunks)).data
    assert (await execute(engine, box.id, f"{IDENTITY}; echo end"))[1] == expected.decode()


async def test_a_timeout_kills_every_descendant_and_nothing_else(engine):
    box = await launch(engine, {"command": ["sleep", "600"]})
    await execute(engine, box.id, "sleep 601 & echo up")
    script = "(setsid sh -c 'sleep 602 & sleep 603' &); echo up; sleep 604"
    ended, _ = await execute(engine, box.id, script, timeout=1)
    assert (ended["signal"], ended["timed_out"]) == (9, True)
    assert commands(box) == ["sleep 600", "sleep 601"]


@pytest.mark.needs_cgroup("pids")
async def test_an_exec_beyond_the_pids_cap_names_it(engine):
    box = await launch(engine, {"command": ["sleep", "600"], "resources": {"pids": 2}})
    with await engine.exec(box.id, parse_exec({"command": ["true"]})) as line:
        assert "resources.pids" in (await hear(line))["text"]
    assert (await engine.status(box.id)).state == "running"


async def test_a_command_that_kills_its_keeper_is_killed_too(engine, gate):
    box = await launch(engine, {"command": ["sleep", "600"]})
    request = parse_exec({"command": "read _; kill -9 $PPID; exec sleep 601", "stdin": True})
    with await engine.exec(box.id, request) as line:
        stdout, stderr, stdin = (await hear(line))["descriptors"]
        os.close(stdin)
        assert (await hear(line))["signal"] == 9
        await anyio.wait_readable(stdout)
        assert os.read(stdout, 1) == b""
        os.close(stdout)
        os.close(stderr)


async def test_a_background_child_may_go_on_printing(engine):
    box = await launch(engine, sh("mkfifo /tmp/done; cat /tmp/done"))
    script = "echo up; (head -c 9000000 /dev/zero; echo $? > /tmp/done) &"
    await execute(engine, box.id, f"until [ -p /tmp/done ]; do :; done; {script}")
    assert await output(engine, box.id) == b"0\n"


async def test_execs_leave_nothing_in_the_supervisor(engine):
    box = await launch(engine, {"command": ["sleep", "600"]})
    supervisor = init_of(box).parent()
    await execute(engine, box.id, "echo")
    before = supervisor.num_fds()
    ends = await asyncio.gather(*(execute(engine, box.id, f"echo {n}") for n in range(30)))
    assert [text for _, text in ends] == [f"{n}\n" for n in range(30)]
    await execute(engine, box.id, "echo")
    assert supervisor.num_fds() <= before + 3  # The last one's, until it hears the hang-up.


async def test_a_container_ends_with_an_exec_inside(engine):
    box = await launch(engine, {"command": ["sleep", "600"]})
    with await engine.exec(box.id, parse_exec({"command": "sleep 601", "tty": True})) as line:
        (terminal,) = (await hear(line))["descriptors"]
        assert (await engine.stop(box.id)).exit_code == 143
        assert (await hear(line))["signal"] == 9
        os.close(terminal)


async def test_terminals_have_their_size_and_are_the_controlling_one(engine):
    script = "stty size < /dev/tty; echo $TERM"
    spec = parse_spec(sh(f"read _; {script}", tty=True))
    box = await engine.submit(spec, id=new_id(), window=(11, 22))
    await engine.launched(box.id)
    _, text = await execute(engine, box.id, f"echo $({script})", tty=True, window=(33, 44))
    assert text == "33 44 xterm\r\n"
    with await engine.input(box.id, once=True) as line:
        (terminal,) = (await hear(line))["descriptors"]
    os.write(terminal, b"go\n")
    os.close(terminal)
    assert await output(engine, box.id) == b"go\r\n11 22\r\nxterm\r\n"


async def test_a_later_try_does_not_wait_for_input_that_has_ended(engine):
    box = await launch(engine, sh("wc -c; exit 1", stdin=True, restart="on-failure:1"))
    with await engine.input(box.id, once=True) as line:
        (pipe,) = (await hear(line))["descriptors"]
    os.write(pipe, b"abc")
    os.close(pipe)
    assert await output(engine, box.id) == b"3\n0\n"
