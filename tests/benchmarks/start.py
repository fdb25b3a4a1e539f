"""The time to start a stopped container, until its command runs."""

from functools import partial
from statistics import median

from tests.benchmarks.harness.bench import SLEEP, call
from tests.benchmarks.harness.report import Report, Target, spread
from tests.benchmarks.harness.timing import PAUSE, interleave

OURS, PODMAN = "`asynccontainer start`", "`podman start`"


async def measure(bench):
    with bench.agent() as ours:
        id = call([*ours, "launch", "-d", bench.spec_file(*SLEEP)]).strip()
        theirs = call(bench.podman_run(*SLEEP, flags=["-d"])).strip()
        starts = {
            OURS: partial(call, [*ours, "start", id]),
            PODMAN: partial(call, bench.podman("start", theirs)),
        }
        stops = {
            OURS: partial(call, [*ours, "stop", "--grace=0", id]),
            PODMAN: partial(call, bench.podman("stop", "--time=0", theirs)),
        }
        try:
            for stop in stops.values():
                stop()
            times = await interleave(starts, 8 if bench.quick else 100, pause=PAUSE, after=stops)
        finally:
            call([*ours, "rm", "-f", id])
            call(bench.podman("rm", "--force", "--time=0", theirs))
    ratio = median(times[OURS]) / median(times[PODMAN])
    return Report(
        ["A stopped container", "Runs", "Median", "99th percentile"],
        [[name, str(len(samples)), *spread(samples)] for name, samples in times.items()],
        [Target(f"{OURS} against {PODMAN}", ratio, 0.5, "times")],
    )
