"""Recovery, `ps` and a new launch, with 100 and with 1,000 containers running."""

import asyncio
import time
from functools import partial
from statistics import median

from asynccontainer import connect
from tests.benchmarks.harness.bench import SLEEP, call, command_line, run_once, running_agent
from tests.benchmarks.harness.counters import cpu_milliseconds
from tests.benchmarks.harness.report import Report, spread
from tests.benchmarks.harness.timing import PAUSE, interleave, repeat, timed

RECOVERY, PS, LAUNCH, CRUN = "Recovery", "`asynccontainer ps`", "`engine.run`", "`crun run`"


async def measure(bench):
    (few, many), rounds = ((5, 50), 10) if bench.quick else ((100, 1000), 100)
    settings, times, cpu = bench.settings("agent"), {}, {}
    for count in (few, many):
        with running_agent(settings) as agent:
            async with connect(**settings) as engine:
                await _grow(engine, bench.spec(*SLEEP), count)
                times[count], cpu[count] = await _use(bench, agent, engine, rounds)
            agent.kill()
        times[count][RECOVERY], cpu[count][RECOVERY] = await _recover(settings, count, rounds // 20)
    with running_agent(settings):
        command = command_line(settings)
        call([*command, "rm", "-f", *call([*command, "ps", "-q"]).split()])

    def row(work, count):
        samples, used = times[count][work], cpu[count].get(work)
        agents = f"{median(used):.1f} ms" if used else ""
        return [f"{work} with {count:,} running", str(len(samples)), *spread(samples), agents]

    return Report(
        ["Work", "Runs", "Median", "99th percentile", "The agent's CPU time, median"],
        [row(work, count) for work in (RECOVERY, PS, LAUNCH, CRUN) for count in (few, many)],
    )


async def _grow(engine, spec, count):
    await repeat(lambda _: engine.launch(spec), count - len(await engine.list()), at_once=4)
    await asyncio.sleep(1)


async def _use(bench, agent, engine, rounds):
    """crun's time shows what the kernel, and any change in the host's speed, add to ours."""
    cpu = {PS: [], LAUNCH: []}

    async def charged(name, work):
        start = cpu_milliseconds(agent.pid)
        await timed(work)
        cpu[name].append(cpu_milliseconds(agent.pid) - start)

    ps = partial(call, [*command_line(bench.settings("agent")), "ps"])
    contenders = {
        PS: partial(charged, PS, ps),
        LAUNCH: partial(charged, LAUNCH, partial(run_once, engine, bench.spec("/bin/true"))),
        CRUN: partial(call, bench.crun_run("/bin/true")),
    }
    return await interleave(contenders, rounds, pause=PAUSE, every={PS: 5}), cpu


async def _recover(settings, count, rounds):
    """From the start of an agent, whose forerunner was killed, until it answers."""
    times, cpu = [], []
    for _ in range(max(rounds, 1)):
        start = time.perf_counter()
        with running_agent(settings) as agent:
            times.append((time.perf_counter() - start) * 1000)
            cpu.append(cpu_milliseconds(agent.pid))
            async with connect(**settings) as engine:
                states = [status.state for status in await engine.list()]
            agent.kill()
        if states != ["running"] * count:
            raise SystemExit(f"{states.count('running')} containers run, not {count}.")
    return times, cpu
