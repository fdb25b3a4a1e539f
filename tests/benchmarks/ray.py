"""Short containers through Ray, beside Ray's own tasks and the same containers without Ray."""

import asyncio
import os
import subprocess
from statistics import median

from asynccontainer import connect
from tests.benchmarks.harness.report import Report
from tests.benchmarks.harness.timing import interleave
from tests.support.cluster import ray_cluster

OURS = "containers through `run_many`"
PLAIN = "Ray tasks that each start a subprocess"
LOCAL = "containers through `connect`, without Ray"


async def measure(bench):
    count, rounds = (20, 1) if bench.quick else (200, 5)
    with bench.agent(), ray_cluster() as nodes:
        samples = await _times(bench, nodes, count, rounds)
    times = {name: median(each) / 1000 for name, each in samples.items()}
    return Report(
        [f"{count} times `/bin/true`, {rounds} runs each", "Median"],
        [[name, f"{seconds:.2f} s"] for name, seconds in times.items()],
    )


async def _times(bench, nodes, count, rounds):
    import ray

    from asynccontainer.integrations.ray import run_many

    cores = len(os.sched_getaffinity(0))
    settings, spec = bench.settings("agent"), bench.spec("/bin/true")
    variables = {f"ASYNCCONTAINER_{name.upper()}": text for name, text in settings.items()}
    # Enough memory that only the cores limit how many run at once.
    nodes.add(variables, num_cpus=cores, memory=cores * spec["resources"]["memory"])
    ray.init(address=nodes.address, logging_level="error")
    task = ray.remote(lambda: subprocess.run(["/bin/true"], capture_output=True).returncode)

    async def ours():
        assert [result.exit_code async for _, result in run_many([spec] * count)] == [0] * count

    async def plain():
        assert await asyncio.gather(*(task.remote() for _ in range(count))) == [0] * count

    async def local():
        left = iter(range(count))

        async def one_after_another(engine):
            for _ in left:
                assert (await engine.run(spec)).exit_code == 0

        async with connect(**settings) as engine:
            await asyncio.gather(*(one_after_another(engine) for _ in range(cores)))

    return await interleave({OURS: ours, PLAIN: plain, LOCAL: local}, rounds)
