"""Runs benchmarks, and prints the tables of docs/performance.md, and then the targets.

A benchmark is a module in this directory with `async def measure(bench) -> Report`. Its docstring
is the caption of its table.
"""

import argparse
import asyncio
import importlib
import os
import pkgutil
import sys
from pathlib import Path

from tests.benchmarks.harness.bench import Bench
from tests.benchmarks.harness.enclosure import prepare_inside, run_enclosed
from tests.benchmarks.harness.report import describe_host, verdicts

NAMES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.ispkg and not module.name.startswith("_")
]
SCALE = ["handover", "idle", "queued", "running"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    choice = f"of {', '.join(NAMES)}; scale stands for {', '.join(SCALE)}; by default, all"
    parser.add_argument("names", nargs="*", help=choice)
    parser.add_argument("--quick", action="store_true", help="few rounds: to try, not to quote")
    parser.add_argument("--trace", type=Path, help="for queue: a CSV file of jobs to replay")
    parser.add_argument("--chart", type=Path, help="for queue: the SVG file to draw")
    parser.add_argument("--enclosure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.names = [
        part for name in arguments.names for part in (SCALE if name == "scale" else [name])
    ]
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is named {min(unknown)!r}; choose from {', '.join(NAMES)}")
    if os.geteuid() != 0:
        parser.error("containers need root; run `make bench`, which uses sudo")
    return arguments


def main():
    arguments = parse_arguments()
    if not arguments.enclosure:
        return run_enclosed([sys.executable, "-m", __package__, *sys.argv[1:], "--enclosure"])
    prepare_inside()
    print(describe_host(), flush=True)
    targets = []
    for name in arguments.names or NAMES:
        part = importlib.import_module(f"{__package__}.{name}")
        report = asyncio.run(part.measure(Bench(name, arguments)))
        print(f"\n### `{name}`\n\n{part.__doc__}\n\n{report.markdown()}", flush=True)
        targets += report.targets
    if targets:
        print(f"\n## Targets\n\n{verdicts(targets)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
