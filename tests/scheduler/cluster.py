"""A host for the pure scheduler: GPUs that it hands out first-fit, and a simulated clock."""

import itertools
from collections import defaultdict
from fractions import Fraction

from asynccontainer.auth.principal import ROOT, Member
from asynccontainer.auth.quotas import Quotas
from asynccontainer.scheduler.request import Caps, Need, Request, Waiting
from asynccontainer.scheduler.scheduler import Refusal, Scheduler

ANN, BEN, CY = (
    Member(name=name, uid=uid, gid=uid, groups=(), uids=(), gids=())
    for uid, name in enumerate(["ann", "ben", "cy"], 70001)
)


class Cluster:
    def __init__(self, gpus=2, cpus=None, memory=None):
        self.gpus = [f"gpu:{number}" for number in range(gpus)]
        self.used = defaultdict(float)
        self.scheduler = Scheduler(Caps.of(cpus, memory), Quotas(), self.used.__getitem__)
        self.now = 0.0
        self.loads = dict.fromkeys(self.gpus, Fraction(0))
        self._arrivals = itertools.count()

    def limit(self, **quota):
        self.scheduler.accounts.use(Quotas(default=quota))

    def enter(self, principal=ROOT, gpus=1, *, share=1, among=None, caps=None, **fields):
        sequence, share = next(self._arrivals), Fraction(share)
        need = Need(resources=frozenset(among or self.gpus), count=gpus, amount=share)
        request = Request(
            id=str(sequence),
            principal=principal,
            sequence=sequence,
            needs={"gpus": need} if gpus else {},
            caps=caps or Caps(),
            gpus=gpus * share,
            **fields,
        )
        self.scheduler.queue.add(request)
        return request

    def ask(self, *arguments, **fields):
        request = self.enter(*arguments, **fields)
        self.settle()
        return request

    def runs(self, request):
        return request.id in self.scheduler.allocator.grants

    def release(self, request):
        for name, amount in self.scheduler.allocator.grants[request.id].held.items():
            self.loads[name] -= amount
        self.scheduler.release(request.id)

    def end(self, request):
        self.release(request)
        return self.settle()

    def settle(self):
        """Hold a round, and give the requests that it started."""
        offers, answer, started = self.scheduler.round(self.now), None, []
        while True:
            try:
                offer = offers.send(answer)
            except StopIteration:
                return started
            answer = self._admit(offer)
            if isinstance(answer, dict):
                started.append(offer.request)

    def _admit(self, offer):
        if (need := offer.request.needs.get("gpus")) is None:
            return None if offer.is_what_if else {}
        free = [
            name
            for name in self.gpus
            if name in need.resources and name not in offer.spoken_for
            if self.loads[name] + need.amount <= 1
        ]
        if len(free) < need.count:
            waiting = Waiting(message="waiting for GPUs", resources=need.resources, need=need)
            return Refusal("gpus", waiting)
        chosen = sorted(free, key=self.loads.get, reverse=True)[: need.count]
        for name in chosen:
            self.loads[name] += need.amount
        return dict.fromkeys(chosen, need.amount)
