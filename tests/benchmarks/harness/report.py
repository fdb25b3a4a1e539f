"""Figures and targets, as Markdown."""

import math
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import asynccontainer
from tests.benchmarks.harness.bench import call


def percentile(samples, percent):
    """By nearest rank, so it is always a value that was measured."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def spread(milliseconds):
    """The cells for the median and the 99th percentile."""
    return [f"{median(milliseconds):.1f} ms", f"{percentile(milliseconds, 99):.1f} ms"]


@dataclass
class Target:
    """Less is better. `most` must be reached, and `aim` is hoped for."""

    subject: str
    measured: float
    most: float
    unit: str
    aim: float | None = None

    def cells(self):
        return {
            "Target": self.subject,
            "At most": f"{self.most:.3g} {self.unit}",
            "Aim": "" if self.aim is None else f"{self.aim:g} {self.unit}",
            "Measured": f"{self.measured:.3g} {self.unit}",
            "Result": self._verdict(),
        }

    def _verdict(self):
        if self.measured > self.most:
            return "**missed**"
        if self.aim is None:
            return "met"
        if self.measured <= self.aim:
            return "aim met"
        return "met; aim missed"


@dataclass
class Report:
    columns: list[str]
    rows: list[list[str]]
    targets: list[Target] = field(default_factory=list)

    def markdown(self):
        return _table(self.columns, self.rows)


def verdicts(targets):
    cells = [target.cells() for target in targets]
    return _table(list(cells[0]), [list(each.values()) for each in cells])


def _table(columns, rows):
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]])


def describe_host():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cgroups = "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1"
    kernel = platform.release().partition("-")[0]
    crun, podman = (call([name, "--version"]).split()[2] for name in ("crun", "podman"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"Linux {kernel}, cgroup {cgroups}, load average {os.getloadavg()[0]:.1f} at the start.\n"
        f"asynccontainer {asynccontainer.__version__} on Python {platform.python_version()}, "
        f"crun {crun}, podman {podman}."
    )
