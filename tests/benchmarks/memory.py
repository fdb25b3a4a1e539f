"""The memory that each running container costs, beyond its own command."""

import subprocess
import time
from contextlib import suppress

import psutil

from tests.benchmarks.harness.bench import SLEEP, call
from tests.benchmarks.harness.report import Report, Target

PATIENCE_SECONDS = 60


async def measure(bench):
    count = 5 if bench.quick else 50
    # First, since this runs podman once, whose clean-up must not be counted as crun's.
    bundles = [bench.crun_run(*SLEEP) for _ in range(1 + count)]
    costs = {
        "asynccontainer": _ours(bench, count),
        "`crun run`, in the foreground": _crun(bench, bundles),
        "`podman run -d`": _podman(bench, count),
    }
    return Report(
        [f"PSS, over {count} more containers", "For each", "With the first one alone"],
        [[name, f"{each:.2f} MB", f"{first:.1f} MB"] for name, (each, first) in costs.items()],
        [Target("PSS for each running container", costs["asynccontainer"][0], 4, "MB", aim=1.5)],
    )


def _ours(bench, count):
    with bench.agent() as command_line:
        spec = bench.spec_file(*SLEEP)
        cost = _cost(lambda: call([*command_line, "launch", "-d", spec]), count)
        call([*command_line, "rm", "-f", *call([*command_line, "ps", "-q"]).split()])
    return cost


def _crun(bench, bundles):
    runs = []
    cost = _cost(lambda: runs.append(subprocess.Popen(bundles[len(runs)])), len(bundles) - 1)
    for run in runs:
        call(bench.crun("kill", run.args[-1], "KILL"))
        run.wait()
    return cost


def _podman(bench, count):
    cost = _cost(lambda: call(bench.podman_run(*SLEEP, flags=["-d"])), count)
    call(bench.podman("rm", "--all", "--force", "--time=0"))
    return cost


def _cost(start, count):
    """In MB: the growth for each further container, and the total with one."""
    start()
    first = _overhead(containers=1)
    for _ in range(count):
        start()
    return (_overhead(containers=1 + count) - first) / count, first


def _overhead(containers):
    """The PSS of every process in the run's pid namespace but the benchmark and the commands."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        processes = list(psutil.process_iter(["name"]))
        others = [process for process in processes if process.info["name"] != "sleep"]
        if len(processes) - len(others) == containers:
            break
        if time.monotonic() > deadline:
            raise SystemExit(f"{len(processes) - len(others)} containers run, not {containers}.")
        time.sleep(0.1)
    total = 0
    for process in others:
        if process.pid not in (1, psutil.Process().pid):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total / 1e6
