"""A member that makes part of the agent hang keeps no GPU by it, and holds up nobody else."""

import asyncio
import fcntl
import math
import os
import time

import anyio.to_thread
import pytest

from asynccontainer.auth.principal import find_member
from asynccontainer.auth.quotas import Quota, Quotas
from asynccontainer.engine import container, lifecycle, supervisor
from asynccontainer.engine.queueing import longest_run
from asynccontainer.engine.service import LocalService
from asynccontainer.engine.store.record import Record, StartMark
from asynccontainer.images.chown_layers import with_chown_layers
from asynccontainer.isolators.filesystem import FilesystemIsolator
from asynccontainer.linux.process import identify
from asynccontainer.protocol.frames import new_id
from asynccontainer.runtime import protocol
from asynccontainer.spec import parse_spec
from tests.scheduler.cluster import ANN
from tests.support.needs import IS_ROOT
from tests.support.site import sh
from tests.support.users import FIRST_ID

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not IS_ROOT, reason="needs root: it sets ids")]
MEMBER = find_member(FIRST_ID + 150, FIRST_ID + 150, [])


async def launch(engine, spec):
    status = await LocalService(engine.engine, MEMBER).submit(parse_spec(spec), id=new_id())
    return await engine.launched(status.id)


async def test_a_terminal_that_was_made_blocking_does_not_hold_back_the_end(site):
    async with site.engine() as engine:
        status = await launch(engine, sh("read _; exit 3", tty=True))
        with await engine.input(status.id, once=False) as line:
            await anyio.wait_readable(line)
            (master,) = protocol.receive(line, 1)["descriptors"]
        os.set_blocking(master, True)
        os.write(master, b"\n")
        assert (await engine.wait(status.id)).exit_code == 3
        os.close(master)


async def test_the_longest_run_holds_without_the_supervisor(site, monkeypatch):
    async with site.engine() as engine:
        quota = Quota(longest_run=600)
        monkeypatch.setattr(Quotas, "of", lambda *_: quota)
        status = await launch(engine, sh("exec sleep 600", restart="always"))
    monkeypatch.setattr(longest_run, "_OVERDUE_SECONDS", -600)
    monkeypatch.setattr(container, "_SUPERVISOR_PATIENCE_SECONDS", 0)
    # As if it hung: it carries out no stop, and nothing but its own death ends the container.
    monkeypatch.setattr(supervisor.Supervisor, "stop", lambda *_: None)
    async with site.engine() as engine:
        assert (await engine.wait(status.id)).restarts == 0


def test_a_members_timeout_is_overdue_once_its_grace_is_well_over():
    spec = parse_spec(sh("true", timeout=100, stop_grace=20))
    me = identify(os.getpid())
    mark = StartMark(supervisor=me, init=me, started=time.time())
    record = Record(id="a", sequence=1, name="a", spec=spec, owner="ann", created=0, mark=mark)
    assert longest_run.until_overdue(record) == math.inf
    record.member = ANN
    assert longest_run.until_overdue(record) == pytest.approx(150, abs=10)
    assert (longest_run.give_up(record).reason, record.is_last_attempt) == ("timeout", False)


async def test_a_path_that_hangs_gives_the_reservation_back(site, monkeypatch):
    monkeypatch.setattr(lifecycle, "_BUILD_SECONDS", 0.01)
    monkeypatch.setattr(FilesystemIsolator, "prepare", lambda *_: asyncio.Event().wait())
    async with site.engine() as engine:
        status = await launch(engine, sh("true"))
        assert (status.state, "was not built in" in status.message) == ("queued", True)
        assert engine.engine.scheduler.allocator.grants == {}


async def test_waiting_for_a_patch_takes_none_of_the_common_threads(tmp_path):
    (layer := tmp_path / "layer").mkdir()
    lock = os.open(layer, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    patching = asyncio.create_task(with_chown_layers(parse_spec(sh("true")), [str(layer)], MEMBER))
    await anyio.wait_all_tasks_blocked()
    taken = anyio.to_thread.current_default_thread_limiter().borrowed_tokens
    os.close(lock)
    assert (taken, await patching) == (0, [str(layer)])
