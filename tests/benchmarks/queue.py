"""How long jobs wait for 8 GPUs under each order of the queue, on a simulated clock."""

import os
from statistics import mean, median

from tests.benchmarks.harness.chart import bar_chart
from tests.benchmarks.harness.report import Report, Target
from tests.benchmarks.harness.simulation import Rules, Simulation
from tests.benchmarks.harness.workload import GPUS, HOUR, make_up, read_trace

STRICT, DEFAULT, SHORT = "Strict arrival order", "Backfill, the default", "With `short-first`"
ORDERS = {
    STRICT: Rules(is_strict=True),
    DEFAULT: Rules(),
    SHORT: Rules(is_short_first=True),
    "The default, best-effort jobs `preemptible`": Rules(preempts=True),
    "`short-first`, best-effort jobs `preemptible`": Rules(is_short_first=True, preempts=True),
}
# For the production trace of docs/performance.md: the mean hours of all jobs, and of the largest.
MOST = {DEFAULT: (20, 55), SHORT: (5, 35)}


async def measure(bench):
    jobs = read_trace(bench.trace) if bench.trace else make_up(3000)
    if bench.quick:
        jobs = jobs[:300]
    work = sum(job.gpus_held * job.duration_s for job in jobs)
    rows, means = [], {}
    for name, rules in ORDERS.items():
        outcome = Simulation(jobs, rules).run()
        hours = [outcome.waits[number] / HOUR for number in range(len(jobs))]
        largest = [wait for wait, job in zip(hours, jobs, strict=True) if job.gpus == GPUS]
        means[name] = mean(hours), mean(largest or [0])
        waits = (mean(hours), median(hours), max(hours), means[name][1])
        lost = f"{outcome.lost_gpu_seconds / work:.1%}, in {outcome.preemptions:,} preemptions"
        rows.append([name, *(f"{each:.1f} h" for each in waits), lost if rules.preempts else ""])
    source = "jobs of a trace" if bench.trace else "made-up jobs"
    if bench.chart:
        _draw(bench.chart, f"Mean wait on a host with {GPUS} GPUs: {len(jobs):,} {source}", means)
    return Report(
        [
            f"The wait of {len(jobs):,} {source}",
            *("Mean", "Median", "Longest", f"Mean of the {GPUS}-GPU jobs", "Work lost"),
        ],
        rows,
        _targets(means) if bench.trace and not bench.quick else [],
    )


def _targets(means):
    subjects = ("the mean wait", f"that of the {GPUS}-GPU jobs")
    return [
        Target(f"{name}: {subject}", hours, most, "h")
        for name in MOST
        for subject, hours, most in zip(subjects, means[name], MOST[name], strict=True)
    ]


def _draw(path, title, means):
    panels = {
        heading: {name: means[name][index] for name in (STRICT, DEFAULT, SHORT)}
        for index, heading in enumerate(("All jobs", f"Jobs that need all {GPUS} GPUs"))
    }
    path.write_text(bar_chart(title, panels, "h", ours={DEFAULT, SHORT}))
    directory = path.parent.stat()
    os.chown(path, directory.st_uid, directory.st_gid)  # We may be under sudo.
