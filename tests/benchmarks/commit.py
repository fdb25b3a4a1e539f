"""A commit of a container's new files and a first start from it, and the memory that it takes."""

import json
import os
import shutil
import time
from statistics import median

from asynccontainer.linux.paths import remove_tree
from tests.benchmarks.harness.bench import call
from tests.benchmarks.harness.report import Report, Target
from tests.benchmarks.images import peak_memory
from tests.support.images import busybox_image

BYTES, FILES, IN_A_DIRECTORY = 10**9, 20_000, 200
OURS, PODMAN = "asynccontainer", "podman"
# The copies differ in their names alone, which neither contender takes advantage of.
FILL = """
mkdir /data /data/1
for number in $(seq {files}); do head -c {each} /dev/urandom > /data/1/$number; done
for number in $(seq 2 {directories}); do cp -r /data/1 /data/$number; done
"""


async def measure(bench):
    scale, rounds = (0.02, 1) if bench.quick else (1, 2)
    image = busybox_image(bench.folder / "layout").reference
    policy = bench.folder / "policy.json"
    policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    trusting = f"--signature-policy={policy}"
    apart = {1, os.getpid()}
    base = call(bench.podman("pull", "-q", trusting, image)).strip()
    call(bench.podman_run("sh", "-ec", _fill(scale), flags=["--name=full"], image=base))
    times = {OURS: [], PODMAN: []}
    with bench.agent() as ours:
        call([*ours, "run", "--name=full", "--network=none", image, "sh", "-ec", _fill(scale)])
        commit = [*ours, "commit", "full", "made"]
        start = [*ours, "launch", "--rm", _spec(bench)]
        podman_commit = bench.podman("commit", "-q", "full", "made")
        podman_start = bench.podman_run("/bin/true", flags=["--rm"], image="localhost/made")
        for _ in range(rounds):
            times[OURS].append(_seconds(commit, start))
            call([*ours, "rmi", "made"])
            times[PODMAN].append(_seconds(podman_commit, podman_start))
            call(bench.podman("rmi", "--no-prune", "localhost/made"))
        call(bench.podman("rm", "full"))
        peak = peak_memory(commit, apart)
        call([*ours, "prune", "--all"])
        if shutil.disk_usage(bench.folder).free < 22 * BYTES * scale:
            raise SystemExit("The large commit needs 22 GB of free space.")
        call([*ours, "run", "--name=full", "--network=none", image, "sh", "-ec", _fill(10 * scale)])
        large_peak = peak_memory(commit, apart)
    remove_tree(bench.folder / "agent")

    medians = {
        name: [median(each) for each in zip(*pairs, strict=True)] for name, pairs in times.items()
    }
    ratio = sum(medians[OURS]) / sum(medians[PODMAN])
    size = f"{BYTES * scale / 1e9:g} GB in {FILES * scale:,.0f} files"
    return Report(
        [size, OURS, PODMAN],
        [
            [f"`commit`, median of {rounds}", *(f"{each[0]:.2f} s" for each in medians.values())],
            ["The first start from it", *(f"{each[1]:.2f} s" for each in medians.values())],
            ["`commit`, peak PSS", f"{peak:.0f} MB", ""],
            ["The same at ten times the size", f"{large_peak:.0f} MB", ""],
        ],
        [
            Target("A commit and a first start against podman's", ratio, 0.5, "times"),
            Target("A commit's memory at ten times the size", large_peak / peak, 1.2, "times"),
        ],
    )


def _fill(scale):
    each, directories = BYTES // FILES, round(FILES * scale / IN_A_DIRECTORY)
    return FILL.format(files=IN_A_DIRECTORY, each=each, directories=directories)


def _spec(bench):
    path = bench.folder / "made.json"
    path.write_text(json.dumps(bench.spec("/bin/true", image="made")))
    return path


def _seconds(*commands):
    os.sync()  # Or this contender would pay for earlier writes.
    times = []
    for command in commands:
        start = time.perf_counter()
        call(command)
        times.append(time.perf_counter() - start)
    return times
