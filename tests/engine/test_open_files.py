"""An engine whose program has too low a limit on open files for its containers."""

import asyncio
import gc
import os
import resource
from contextlib import contextmanager

import pytest

from asynccontainer import Error
from asynccontainer.engine import recovery
from asynccontainer.isolators import open_files
from asynccontainer.linux import descriptors as limits
from asynccontainer.linux.process import identify, open_process
from tests.support.site import launch, sh

SLEEP = sh("exec sleep 600")


def lowest_free():
    os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    return descriptor


@contextmanager
def room_for(count):
    """Gaps below the highest descriptor are filled, so that the room is exact."""
    gc.collect()  # Or a file that an earlier test dropped could open a gap later.
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    fillers = []
    while lowest_free() <= highest:
        fillers.append(os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free() + count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        for filler in fillers:
            os.close(filler)


@pytest.mark.anyio
async def test_the_soft_limit_is_raised_only_when_a_launch_needs_it(site):
    async with site.engine() as engine:
        for room, is_raised in ((600, False), (open_files.FOR_A_LAUNCH // 2, True)):
            with room_for(room):
                assert (await launch(engine, SLEEP)).state == "running"
                soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
                assert (soft == hard) == is_raised


@pytest.mark.anyio
async def test_near_the_limit_a_launch_waits_and_a_recovery_is_refused(site, monkeypatch):
    # A hard limit, once lowered, could not be raised again for the other tests.
    monkeypatch.setattr(limits, "allow_most_open_files", lambda: None)
    async with site.engine() as engine:
        first = await launch(engine, SLEEP)
        with room_for(open_files.FOR_A_LAUNCH // 2):
            waiting = await launch(engine, sh("exit 3"))
        assert waiting.state == "queued"
        assert "ulimit -n" in waiting.message
        assert (await asyncio.wait_for(engine.wait(waiting.id), 60)).exit_code == 3
        await engine.remove(waiting.id)
    # Asking for more stands for many containers.
    with monkeypatch.context() as patch, room_for(100):
        patch.setattr(recovery, "SPARE_DESCRIPTORS", 200)
        with pytest.raises(Error, match="ulimit -n"):
            async with site.engine():
                pass
    async with site.engine() as engine:
        (kept,) = await engine.containers(all=True)
        assert (kept.id, kept.state, kept.pid) == (first.id, "running", first.pid)


def test_a_process_that_cannot_be_checked_costs_no_descriptor():
    us = identify(os.getpid())
    with room_for(1):
        free = lowest_free()
        with pytest.raises(OSError, match="Too many open files"):
            open_process(us)
        assert lowest_free() == free
