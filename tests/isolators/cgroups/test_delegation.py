"""Who counts as an external process in a v2 cgroup whose controllers the engine would pass on."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import anyio
import pytest

from asynccontainer import Error
from asynccontainer.isolators.cgroups import delegation
from asynccontainer.linux.cgroups import find_hierarchies

V2 = next((each for each in find_hierarchies() if each.version == 2 and each.own), None)
pytestmark = [
    pytest.mark.needs_root("it makes a cgroup itself"),
    pytest.mark.skipif(V2 is None, reason="needs a mount of cgroup v2"),
]

# The shell's own command line must not have the words that mark a helper.
AS_A_HELPER = f"exec {sys.executable} -c 'input();'' from asynccontainer.linux import cgroups'"


@pytest.fixture
def directory():
    directory = Path(V2.own, f"test-{uuid4().hex}")
    directory.mkdir()
    yield directory
    directory.rmdir()


@contextmanager
def child_in(directory, then):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", f"echo; read _; {then}"], **pipes) as child:
        try:
            child.stdout.readline()  # Until then its command line may be empty.
            (directory / "cgroup.procs").write_text(f"{child.pid}")
            yield child
        finally:
            child.kill()


async def check(directory):
    await delegation.check(str(directory), str(directory), {"pids"})


@pytest.mark.parametrize("then", ["exit", AS_A_HELPER], ids=["ends", "becomes a helper"])
async def test_a_child_that_is_only_passing_is_waited_for(directory, then, monkeypatch):
    monkeypatch.setattr(delegation, "_SETTLE_SECONDS", 600)
    with child_in(directory, then) as child:
        async with anyio.create_task_group() as checking:
            checking.start_soon(check, directory)
            await anyio.wait_all_tasks_blocked()
            assert not delegation._is_ours(child.pid)
            os.write(child.stdin.fileno(), b"\n")
        assert delegation._is_ours(child.pid)


async def test_a_child_that_stays_is_external_and_is_not_moved(directory):
    with child_in(directory, "exit") as child:
        with pytest.raises(Error, match="holds other processes"):
            await delegation.enable(str(directory), str(directory), {"pids"})
        assert (directory / "cgroup.procs").read_text() == f"{child.pid}\n"
