"""A submission and a grant, with 1,000 and with 10,000 requests waiting for one GPU."""

import os
import signal
from contextlib import AsyncExitStack, aclosing
from statistics import median

from asynccontainer import connect
from tests.benchmarks.harness.bench import SLEEP, running_agent
from tests.benchmarks.harness.counters import cpu_milliseconds
from tests.benchmarks.harness.report import Report, Target, spread
from tests.benchmarks.harness.timing import PAUSE, interleave, repeat

SUBMISSION, GRANT = "A submission", "A grant"


class Line:
    """An agent whose one GPU is held. A submission and a grant keep its queue at one length."""

    def __init__(self, spec):
        self._spec = spec
        self.cpu = {SUBMISSION: [], GRANT: []}

    async def open(self, stack, settings, length):
        self._agent = stack.enter_context(running_agent(settings))
        self._engine = await stack.enter_async_context(connect(**settings))
        async with aclosing(self._engine.events()) as events:
            await self._engine.launch(self._spec)
            self._holder = await self._next_to_run(events)
        await repeat(lambda _: self._engine.launch(self._spec), length, at_once=16)
        self._events = await stack.enter_async_context(aclosing(self._engine.events()))
        stack.push_async_callback(self._close)

    async def submit(self):
        start = cpu_milliseconds(self._agent.pid)
        await self._engine.launch(self._spec)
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


async def measure(bench):
    lengths, rounds = ((50, 500), 10) if bench.quick else ((1000, 10_000), 100)
    lines = {length: Line(bench.spec(*SLEEP, gpus=1)) for length in lengths}
    contenders = {(SUBMISSION, length): line.submit for length, line in lines.items()}
    contenders |= {(GRANT, length): line.grant for length, line in lines.items()}
    async with AsyncExitStack() as stack:
        for length, line in lines.items():
            await line.open(stack, bench.settings(f"agent-{length}", gpus=1), length)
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
