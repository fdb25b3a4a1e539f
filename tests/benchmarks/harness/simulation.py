"""The product's scheduler on a simulated clock, with one user and no cost for a launch."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from asynccontainer.auth.principal import ROOT
from asynccontainer.auth.quotas import Quotas
from asynccontainer.scheduler.forecast import hold_round
from asynccontainer.scheduler.request import Caps, Need, Request
from asynccontainer.scheduler.scheduler import Scheduler
from tests.benchmarks.harness.workload import GPUS

DEVICES = frozenset(f"gpu{index}" for index in range(GPUS))
# The default `stop_grace`, and the second that the engine adds to it.
GRACE = 11


@dataclass(frozen=True)
class Rules:
    is_strict: bool = False
    is_short_first: bool = False
    # Whether the best-effort jobs are `preemptible`.
    preempts: bool = False


@dataclass
class Outcome:
    # By job, the seconds from its arrival until the start of the attempt that finished.
    waits: dict[int, float] = field(default_factory=dict)
    preemptions: int = 0
    lost_gpu_seconds: float = 0


class Simulation:
    """A preempted job uses all of its grace, and later starts again from the beginning."""

    def __init__(self, jobs, rules):
        self._jobs, self._rules = jobs, rules
        self._scheduler = Scheduler(Caps(), Quotas(), is_short_first=rules.is_short_first)
        self._outcome = Outcome()
        self._arrived = deque()
        self._events, self._numbers = [], itertools.count()
        self._now = 0

    def run(self):
        for number, job in enumerate(self._jobs):
            self._at(job.arrival_s, self._arrived.append, self._request(number, job))
        while self._events:
            self._now = min(self._events[0][0], self._scheduler.next_round)
            while self._events and self._events[0][0] <= self._now:
                heapq.heappop(self._events)[-1]()
            self._schedule()
        if left := len(self._jobs) - len(self._outcome.waits):
            raise SystemExit(f"{left} jobs never finished under {self._rules}.")
        return self._outcome

    def _request(self, number, job):
        share = Fraction(job.share_thousandths, 1000)
        return Request(
            id=str(number),
            principal=ROOT,
            sequence=number,
            needs={"gpu": Need(resources=DEVICES, count=job.gpus, amount=share)},
            gpus=share * job.gpus,
            since=job.arrival_s,
            timeout=job.timeout,
            time_limit=job.timeout + GRACE,
            grace=GRACE,
            is_preemptible=self._rules.preempts and bool(job.best_effort),
        )

    def _at(self, moment, action, argument):
        heapq.heappush(self._events, (moment, next(self._numbers), partial(action, argument)))

    def _schedule(self):
        queue = self._scheduler.queue
        while self._arrived:
            # For strict arrival order, the scheduler sees only the request that has waited longest.
            if self._rules.is_strict and queue:
                self._round()
                if queue:
                    return
            queue.add(self._arrived.popleft())
        self._round()

    def _round(self):
        for grant in hold_round(self._scheduler, self._now):
            self._at(self._now + self._jobs[grant.request.sequence].duration_s, self._finish, grant)
        for preemption in self._scheduler.take_preemptions():
            self._at(self._now + preemption.grace, self._requeue, preemption.victim)

    def _finish(self, grant):
        if self._release(grant):
            self._outcome.waits[grant.request.sequence] = grant.start - grant.request.since

    def _requeue(self, grant):
        if self._release(grant):
            self._outcome.preemptions += 1
            self._outcome.lost_gpu_seconds += (self._now - grant.start) * grant.request.gpus
            self._scheduler.queue.add(grant.request)

    def _release(self, grant):
        """Gives whether this attempt was still running."""
        if is_running := self._scheduler.allocator.grants.get(grant.request.id) is grant:
            self._scheduler.release(grant.request.id)
        return is_running
