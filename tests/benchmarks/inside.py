"""The time to run /bin/true in a live container, and to get a gigabyte of output to a reader."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial
from statistics import median

from asynccontainer import Containerizer
from tests.benchmarks.harness.bench import call
from tests.benchmarks.harness.report import Report, percentile
from tests.benchmarks.harness.timing import interleave

EXEC, CRUN = "`/bin/true` by `box.exec`", "`/bin/true` by `crun exec`"
LAUNCH, PODMAN = "output by `asynccontainer launch --rm`", "output by `podman run --rm`"
IDLE = ("/bin/sh", "-c", "echo up; exec sleep 3600")


async def measure(bench):
    rounds, megabytes, floods = (10, 100, 1) if bench.quick else (300, 1000, 5)
    times = await _exec(bench, rounds) | await _output(bench, megabytes, floods)
    return Report(
        [f"{rounds} runs of `/bin/true`; {floods} of {megabytes} MB", "Median", "99th percentile"],
        [
            [name, f"{median(samples):.1f} ms", f"{percentile(samples, 99):.1f} ms"]
            for name, samples in times.items()
        ],
    )


async def _exec(bench, rounds):
    async with (
        Containerizer(**bench.settings("engine")) as engine,
        engine.open(bench.spec(*IDLE)) as box,
    ):

        async def ours():
            result = await box.exec(["/bin/true"])
            assert result.exit_code == 0, result

        with _live_in_crun(bench) as name:
            crun = partial(call, bench.crun("exec", name, "/bin/true"))
            return await interleave({EXEC: ours, CRUN: crun}, rounds)


@contextmanager
def _live_in_crun(bench):
    command = bench.crun_run(*IDLE)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as crun:
        try:
            if crun.stdout.readline() != b"up\n":
                raise SystemExit("crun's container did not start.")
            yield command[-1]
        finally:
            call(bench.crun("kill", command[-1], "KILL"))


async def _output(bench, megabytes, rounds):
    flood = ("/bin/busybox", "dd", "if=/dev/zero", "bs=1000000", f"count={megabytes}")
    with bench.agent() as command_line:
        commands = {
            LAUNCH: [*command_line, "launch", "--rm", bench.spec_file(*flood)],
            PODMAN: bench.podman_run(*flood, flags=["--rm"]),
        }
        readers = {name: partial(_read, each, megabytes * 10**6) for name, each in commands.items()}
        return await interleave(readers, rounds)


def _read(command, expected):
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **quiet) as process:
        count = sum(map(len, iter(partial(os.read, process.stdout.fileno(), 1 << 20), b"")))
    if (process.returncode, count) != (0, expected):
        raise SystemExit(f"{command[0]} gave {count} bytes, and exited with {process.returncode}.")
