"""A submission and a grant, with 1,000 and with 10,000 different requests waiting for one GPU."""

import asyncio
import itertools
import os
import random
import signal
from contextlib import AsyncExitStack, aclosing
from statistics import median

from asynccontainer import connect
from asynccontainer.client.asynchronous import open_remote
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.benchmarks.harness.bench import MEMORY, SLEEP, running_agent
from tests.benchmarks.harness.counters import cpu_milliseconds
from tests.benchmarks.harness.report import Report, Target, spread
from tests.benchmarks.harness.timing import PAUSE, interleave

SUBMISSION, GRANT = "A submission", "A grant"
# With a total, the scheduler has to weigh each request's memory.
BUDGET = {"resources": "mem:1024"}
BATCH = 1000


class Line:
    """An agent whose one GPU is held. A submission and a grant keep its queue at one length."""

    def __init__(self, specs):
        self._specs = specs
        self.cpu = {SUBMISSION: [], GRANT: []}

    async def open(self, stack, settings, length):
        self._agent = stack.enter_context(running_agent(settings))
        self._engine = await stack.enter_async_context(connect(**settings))
        async with aclosing(self._engine.events()) as events:
            await self._engine.launch(next(self._specs))
            self._holder = await self._next_to_run(events)
        await self._fill(settings, length)
        self._events = await stack.enter_async_context(aclosing(self._engine.events()))
        stack.push_async_callback(self._close)

    async def _fill(self, settings, length):
        async with open_remote(settings) as service:
            for done in range(0, length, BATCH):
                batch = itertools.islice(self._specs, min(BATCH, length - done))
                specs = list(map(parse_spec, batch))
                await service.submit_many(specs, ids=[new_id() for _ in specs])
        while True:
            states = [status.state for status in await self._engine.list()]
            if len(states) != 1 + length:
                raise SystemExit(f"{len(states) - 1} requests wait, not {length}.")
            if states.count("queued") == length:
                return
            await asyncio.sleep(1)

    async def submit(self):
        start = cpu_milliseconds(self._agent.pid)
        await self._engine.launch(next(self._specs))
        self.cpu[SUBMISSION].append(cpu_milliseconds(self._agent.pid) - start)

    async def grant(self):
        start = cpu_milliseconds(self._agent.pid)
        await self._holder.kill()
        self._holder = await self._next_to_run(self._events)
        self.cpu[GRANT].append(cpu_milliseconds(self._agent.pid) - start)

    async def _next_to_run(self, events):
        while (event := await anext(events)).state != "running":
            continue
        return await self._engine.get(event.id)

    async def _close(self):
        """The agent goes first, or it would start the next."""
        pid = (await self._holder.status()).pid
        self._agent.terminate()  # A killed one would be restarted.
        self._agent.wait()
        os.kill(pid, signal.SIGKILL)


def _different_specs(bench):
    """No two have the same memory, timeout, priority or share.

    Each share is over a half, so the end of one container starts exactly one other.
    """
    chance, count = random.Random(0), 20_000
    for memory, timeout, priority, share in zip(
        *(chance.sample(range(count), count) for _ in range(4)), strict=True
    ):
        spec = bench.spec(*SLEEP) | {"timeout": 3600 + timeout, "priority": priority}
        spec["resources"]["memory"] = MEMORY + 4096 * memory
        spec["resources"]["gpus"] = {"share": f"{count + 1 + share}/{2 * count + 1}"}
        yield spec


async def measure(bench):
    lengths, rounds = ((50, 500), 10) if bench.quick else ((1000, 10_000), 100)
    lines = {length: Line(_different_specs(bench)) for length in lengths}
    contenders = {(SUBMISSION, length): line.submit for length, line in lines.items()}
    contenders |= {(GRANT, length): line.grant for length, line in lines.items()}
    async with AsyncExitStack() as stack:
        for length, line in lines.items():
            await line.open(stack, bench.settings(f"agent-{length}", gpus=1) | BUDGET, length)
        times = await interleave(contenders, rounds, pause=PAUSE)

    def row(work, length):
        cpu = median(lines[length].cpu[work])
        return [f"{work} with {length:,} queued", *spread(times[work, length]), f"{cpu:.1f} ms"]

    def target(work):
        short, long = lengths
        ratio = median(times[work, long]) / median(times[work, short])
        return Target(f"{work} with {long:,} queued against {short:,}", ratio, 2, "times")

    return Report(
        [f"{rounds} runs each", "Median", "99th percentile", "The agent's CPU time, median"],
        [row(*key) for key in contenders],
        [target(SUBMISSION), target(GRANT)],
    )
