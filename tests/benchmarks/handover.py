"""The time from one GPU job's exit to the start of the next in the queue, by their own clocks."""

import asyncio
from functools import partial
from itertools import pairwise
from pathlib import Path

from asynccontainer import Containerizer
from tests.benchmarks.harness.bench import call, run_once
from tests.benchmarks.harness.report import Report, spread
from tests.benchmarks.harness.timing import PAUSE, interleave

GAP, PLAIN = "From a job's exit to the next one's start", "`engine.run` of `/bin/true`"
STAMP = Path(__file__).parent / "harness/stamp.c"
IN_A_TURN = 20


async def measure(bench):
    call(["cc", "-static", "-o", bench.root / "bin/stamp", STAMP])
    job = bench.spec("/bin/stamp", str(PAUSE), gpus=1)
    times = {GAP: [], PLAIN: []}
    async with Containerizer(**bench.settings("engine", gpus=1)) as engine:
        plain = {PLAIN: partial(run_once, engine, bench.spec("/bin/true"))}
        for _ in range(1 if bench.quick else 5):
            times[PLAIN] += (await interleave(plain, IN_A_TURN, pause=PAUSE))[PLAIN]
            times[GAP] += await _gaps(engine, job)
    return Report(
        [f"One GPU, {len(times[GAP])} runs each", "Median", "99th percentile"],
        [[name, *spread(samples)] for name, samples in times.items()],
    )


async def _gaps(engine, job):
    results = await asyncio.gather(*(run_once(engine, job) for _ in range(IN_A_TURN + 2)))
    spans = sorted(tuple(map(float, result.stdout.split())) for result in results)
    # The first job runs while the others are still being submitted.
    gaps = [start - end for (_, end), (start, _) in pairwise(spans[1:])]
    if min(gaps) < 0:
        raise SystemExit("Two jobs had the GPU at once.")
    return gaps
