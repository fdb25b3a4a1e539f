"""Durations stay true when the wall clock is stepped. Only this process's clock is."""

import asyncio
import time
from datetime import datetime

import pytest

from tests.support.driver import make_driver
from tests.support.site import launch, sh

DAY = 86400


@pytest.mark.parametrize("step", [DAY, -DAY])
@pytest.mark.parametrize("under_new_engine", [False, True])
async def test_a_step_adds_no_gpu_time_and_ends_no_wait(
    site, gate, monkeypatch, step, under_new_engine
):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver", gpus=1).root)
    true_time, began = time.time, time.monotonic()

    async def step_and_finish(engine):
        assert 0 < (await engine.stats(holder.id)).gpu_seconds < time.monotonic() - began
        await asyncio.to_thread(gate.open, "end")
        status = await engine.wait(holder.id)
        assert (await engine.wait(waiter.id)).exit_code == 0
        started, finished = map(datetime.fromisoformat, (status.started, status.finished))
        charged = sum(each.gpu_seconds for each in await engine.usage([0, 1e11]))
        for seconds in (status.usage.gpu_seconds, (finished - started).total_seconds(), charged):
            assert 0 < seconds < time.monotonic() - began

    async with site.engine() as engine:
        holder = await launch(engine, gate.spec("hold end", "end", resources={"gpus": 1}))
        waiter = await launch(engine, sh("true", resources={"gpus": 1}, queue_timeout="1h"))
        monkeypatch.setattr(time, "time", lambda: true_time() + step)
        if not under_new_engine:
            await step_and_finish(engine)
    if under_new_engine:
        async with site.engine() as engine:
            await step_and_finish(engine)
