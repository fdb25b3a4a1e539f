"""The GPU isolator on its own, with no engine and no container."""

import asyncio
import os
import secrets
from pathlib import Path

import psutil

from asynccontainer.isolators import Host
from asynccontainer.isolators.gpu import GpuIsolator
from asynccontainer.settings import Settings, sources
from asynccontainer.spec import parse_spec
from tests.support.workloads import bare_workload


async def _nothing(*_arguments):
    pass


_running = set()


def start_soon(function):
    _running.add(task := asyncio.create_task(function()))
    task.add_done_callback(_running.discard)


def make_isolator(folder, engine_id=None, **settings):
    """Its `woken` is set when it wakes the queue."""
    engine_id = engine_id or secrets.token_hex(6)
    woken = asyncio.Event()
    settings = {"state_dir": folder / engine_id, "lease_dir": folder / "leases"} | settings
    host = Host(
        settings=Settings.parse(sources.gather(settings)),
        engine_id=engine_id,
        folder=folder / engine_id / "gpu",
        state={},
        checkpoint=_nothing,
        wake=woken.set,
        start_soon=start_soon,
        detach=_nothing,
        quota=None,
    )
    isolator = GpuIsolator(host)
    isolator.woken = woken
    return isolator


def workload(gpus=1, **fields):
    name = secrets.token_hex(6)
    spec = parse_spec({"command": ["true"], "resources": {"gpus": gpus}, **fields})
    return bare_workload(name, spec, Path(name))


async def ask(isolator, gpus=1, **fields):
    """A new workload, and why it waits or None."""
    asking = workload(gpus, **fields)
    await isolator.check(asking)
    return asking, await isolator.admit(asking, set())


async def hold(isolator, gpus=1, **fields):
    holder, waiting = await ask(isolator, gpus, **fields)
    assert waiting is None
    return holder


async def admitted(isolator, waiter):
    """Ask again each time that the isolator wakes the queue, and at no other time."""
    async with asyncio.timeout(30):
        while True:
            await isolator.woken.wait()
            isolator.woken.clear()
            if await isolator.admit(waiter, set()) is None:
                return waiter.gpus


async def pool(isolator):
    return (await isolator.resources())["gpus"]


def has_nvml(pid):
    return "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text()


def nvml_helpers(parent=None):
    children = psutil.Process(parent or os.getpid()).children()
    return [child for child in children if "asynccontainer.gpu.nvml.helper" in _command(child)]


def _command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
