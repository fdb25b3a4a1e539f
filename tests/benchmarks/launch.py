"""The time to make a container, run /bin/true in it and remove it."""

from functools import partial
from statistics import median

from asynccontainer import Containerizer
from tests.benchmarks.harness.bench import call, command_line, run_once
from tests.benchmarks.harness.likeness import check_likeness
from tests.benchmarks.harness.report import Report, Target, spread
from tests.benchmarks.harness.timing import PAUSE, interleave

ENGINE, GPU, CRUN = "`engine.run`", "`engine.run` with a GPU", "`crun run`"
COMMAND_LINE, PODMAN = "`asynccontainer launch --rm`", "`podman run --rm`"
COLD = "`asynccontainer launch --rm` with no agent yet"
EVERY = {COMMAND_LINE: 2, PODMAN: 2, COLD: 8}


async def measure(bench):
    times = await _times(bench, rounds=16 if bench.quick else 200)
    medians = {name: median(samples) for name, samples in times.items()}

    def target(ours, theirs, most, aim):
        ratio = medians[ours] / medians[theirs]
        return Target(f"{ours} against {theirs}", ratio, most, "times", aim)

    return Report(
        ["`/bin/true`", "Runs", "Median", "99th percentile"],
        [[name, str(len(samples)), *spread(samples)] for name, samples in times.items()],
        [target(ENGINE, CRUN, most=1, aim=0.5), target(COMMAND_LINE, PODMAN, most=0.75, aim=0.5)],
    )


async def _times(bench, rounds):
    launch = ["launch", "--rm", bench.spec_file("/bin/true")]
    cold = command_line(bench.settings("cold"))
    with bench.agent() as warm:
        async with Containerizer(**bench.settings("engine", gpus=1)) as engine:
            await check_likeness(bench, engine)
            contenders = {
                ENGINE: partial(run_once, engine, bench.spec("/bin/true")),
                GPU: partial(run_once, engine, bench.spec("/bin/true", gpus=1)),
                CRUN: partial(call, bench.crun_run("/bin/true")),
                COMMAND_LINE: partial(call, [*warm, *launch]),
                COLD: partial(call, [*cold, *launch]),
                PODMAN: partial(call, bench.podman_run("/bin/true", flags=["--rm"])),
            }
            after = {COLD: partial(call, [*cold, "agent", "stop"])}
            times = await interleave(contenders, rounds, pause=PAUSE, every=EVERY, after=after)
            return times | await _back_to_back(contenders, rounds)


async def _back_to_back(contenders, rounds, stretches=4):
    """Each call follows one of its own kind at once, and so pays for what that left behind."""
    times = {}
    for _ in range(stretches):
        for name in (ENGINE, CRUN):
            stretch = await interleave({name: contenders[name]}, rounds // stretches)
            times.setdefault(f"{name}, back to back", []).extend(stretch[name])
    return times
