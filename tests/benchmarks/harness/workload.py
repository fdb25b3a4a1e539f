"""Jobs for one host with 8 GPUs, from a trace file or made up from a seed."""

import csv
import random
from typing import NamedTuple

GPUS = 8
MINUTE, HOUR, DAY = 60, 3600, 86400
TIMEOUTS = (10 * MINUTE, 30 * MINUTE, HOUR, 4 * HOUR, 12 * HOUR, DAY, 2 * DAY)
# How many GPUs a made-up job asks for, the thousandths of each, and how common that is.
SIZES = {(1, 250): 10, (1, 500): 25, (1, 1000): 56, (2, 1000): 4, (4, 1000): 3, (8, 1000): 2}
LOAD = 0.8


class Job(NamedTuple):
    """A row of a trace. The fields are named after its columns."""

    arrival_s: int
    duration_s: int
    gpus: int
    share_thousandths: int
    best_effort: int

    @property
    def timeout(self):
        """The next round figure, as its owner might choose it."""
        return next(each for each in TIMEOUTS if each >= self.duration_s)

    @property
    def gpus_held(self):
        return self.gpus * self.share_thousandths / 1000

    @property
    def is_possible(self):
        fits = 1 <= self.gpus <= GPUS and 1 <= self.share_thousandths <= 1000
        return fits and 0 <= self.duration_s <= TIMEOUTS[-1]


def read_trace(path):
    try:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        jobs = [Job(*(int(row[name]) for name in Job._fields)) for row in rows]
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError):
        columns = ", ".join(Job._fields)
        raise SystemExit(f"{path} must be CSV with whole numbers for {columns}.") from None
    if not jobs or not all(job.is_possible for job in jobs):
        raise SystemExit(f"{path} must have jobs, each on 1 to {GPUS} GPUs for at most two days.")
    return sorted(jobs, key=lambda job: job.arrival_s)


def make_up(count, seed=0):
    """Most jobs are short and small. They arrive at random, and ask for `LOAD` of the GPUs."""
    chance, jobs = random.Random(seed), []
    for size in chance.choices(list(SIZES), list(SIZES.values()), k=count):
        duration = min(round(20 * MINUTE * chance.lognormvariate(0, 1.6)), TIMEOUTS[-1])
        jobs.append(Job(0, duration, *size, best_effort=int(chance.random() < 0.4)))
    span = round(sum(job.gpus_held * job.duration_s for job in jobs) / GPUS / LOAD)
    return sorted(job._replace(arrival_s=chance.randrange(span)) for job in jobs)
