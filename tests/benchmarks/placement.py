"""Choosing the best set among 16 free GPUs, for every size of set."""

import random
import time
from statistics import median

from asynccontainer.gpu.placement import best_set
from tests.benchmarks.harness.report import Report
from tests.support.topologies import random_devices, switched

GPUS = 16


async def measure(bench):
    rounds = 11 if bench.quick else 101
    machines = {"NVSwitch": switched(GPUS), "Random links": random_devices(random.Random(0), GPUS)}
    rows = []
    for name, cards in machines.items():
        times = {count: _milliseconds(cards, count, rounds) for count in range(1, GPUS + 1)}
        rows.append([name, *(f"{ms:.2f} ms" for ms in (times[1], times[8], max(times.values())))])
    return Report(
        [
            f"Choosing among {GPUS} GPUs, median CPU time of {rounds}",
            "One",
            "Eight",
            "The slowest count",
        ],
        rows,
    )


def _milliseconds(cards, count, rounds):
    """Of CPU time: the choice does no I/O, so any more on the clock is other programs' time."""
    samples = []
    for _ in range(rounds):
        start = time.thread_time()
        best_set(cards, count)
        samples.append(time.thread_time() - start)
    return median(samples) * 1000
