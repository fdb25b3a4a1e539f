"""How often our processes wake while their containers only sleep."""

import asyncio
from collections import Counter

import psutil

from asynccontainer import connect
from tests.benchmarks.harness.bench import SLEEP, running_agent
from tests.benchmarks.harness.counters import context_switches
from tests.benchmarks.harness.report import Report

GPUS = 8
SETTLING_SECONDS = 3


async def measure(bench):
    # A full run outlasts our slowest timer, of a minute.
    count, seconds = (10, 3) if bench.quick else (100, 61)
    settings = bench.settings("agent", gpus=GPUS)
    with running_agent(settings) as agent:
        async with connect(**settings) as engine:
            for number in range(count):
                await engine.launch(bench.spec(*SLEEP, gpus=int(number < GPUS)))
        await asyncio.sleep(SETTLING_SECONDS)
        before = _switches(agent.pid)
        await asyncio.sleep(seconds)
        after = _switches(agent.pid)
        async with connect(**settings) as engine:
            for status in await engine.list():
                await (await engine.get(status.id)).remove(force=True)
    threads, woken = Counter(), Counter()
    for key in before | after:
        kind = key[0]
        threads[kind] += 1
        # A thread that has ended woke at least once, to do so.
        woken[kind] += after[key] - before.get(key, 0) if key in after else 1
    return Report(
        [f"{count} containers, {GPUS} with a GPU, for {seconds} s", "Threads", "Context switches"],
        [[kind, str(threads[kind]), str(woken[kind])] for kind in threads],
    )


def _switches(agent):
    """By kind of process and thread id, for all in the run but the benchmark and the commands."""
    return {
        ("agent" if process.pid == agent else _kind(process), thread): switches
        for process in psutil.process_iter()
        if process.pid not in (1, psutil.Process().pid) and process.name() != "sleep"
        for thread, switches in context_switches(process.pid).items()
    }


def _kind(process):
    is_helper = "gpu.health.helper" in " ".join(process.cmdline())
    return "NVML helper" if is_helper else process.name().removeprefix("ac-")
