"""Many short containers, several at a time and with no pause, so that all their work counts."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from asynccontainer import Containerizer
from tests.benchmarks.harness.bench import call, run_once
from tests.benchmarks.harness.report import Report, Target, spread
from tests.benchmarks.harness.timing import repeat

ENGINE, CRUN, PODMAN = "`engine.run`", "`crun run`", "`podman run --rm`"
# Symmetrical, so that a steady drift in the host's speed falls on all alike.
TURNS = (ENGINE, CRUN, PODMAN, CRUN, ENGINE)
AT_ONCE = 16
# The kernel takes namespaces and cgroups apart after their last user has gone.
SETTLING_SECONDS = 1


@dataclass
class Tally:
    samples: list[float] = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def rate(self):
        return len(self.samples) / self.seconds

    def cells(self):
        cpu = self.cpu_seconds * 1000 / len(self.samples)
        return [f"{self.rate:.1f}", *spread(self.samples), f"{cpu:.1f} ms"]


async def measure(bench):
    count = 32 if bench.quick else 500
    tallies = await _tallies(bench, count)
    ratio = tallies[CRUN].rate / tallies[ENGINE].rate
    return Report(
        [
            f"{count} times `/bin/true`, {AT_ONCE} at a time",
            *("In a second", "Median", "99th percentile", "The host's CPU time for each"),
        ],
        [[name, *tally.cells()] for name, tally in tallies.items()],
        [Target(f"Time for {count} containers against {CRUN}", ratio, 1 / 0.75, "times", aim=1)],
    )


async def _tallies(bench, count):
    loop, spec = asyncio.get_running_loop(), bench.spec("/bin/true")
    bundles = [bench.crun_run("/bin/true") for _ in range(AT_ONCE)]
    podman = bench.podman_run("/bin/true", flags=["--rm"])
    with ThreadPoolExecutor(AT_ONCE) as threads:
        async with Containerizer(**bench.settings("engine")) as engine:
            contenders = {
                ENGINE: lambda lane: run_once(engine, spec),
                CRUN: lambda lane: loop.run_in_executor(threads, call, bundles[lane]),
                PODMAN: lambda lane: loop.run_in_executor(threads, call, podman),
            }
            for work in contenders.values():
                await work(0)
            tallies = {name: Tally() for name in contenders}
            for name in TURNS:
                await _take_turn(contenders[name], count, tallies[name])
            return tallies


async def _take_turn(work, count, tally):
    start, busy = time.perf_counter(), _busy_seconds()
    tally.samples += await repeat(work, count, AT_ONCE)
    tally.seconds += time.perf_counter() - start
    await asyncio.sleep(SETTLING_SECONDS)
    tally.cpu_seconds += _busy_seconds() - busy


def _busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq
