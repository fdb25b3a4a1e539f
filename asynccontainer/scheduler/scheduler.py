"""The scheduler: from the requests, the grants and the time, it says whom to start.

In a round, the first request of each class is offered a start. One that lacks nothing but
resources gets a reservation, and later requests start only if they cannot delay it.
"""

import heapq
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from asynccontainer.auth.principal import Member
from asynccontainer.auth.quotas import Quotas
from asynccontainer.scheduler.accounting import Account, Accounts
from asynccontainer.scheduler.allocator import Allocator, Reservation, show
from asynccontainer.scheduler.policy import Policy
from asynccontainer.scheduler.queue import Least, Order, Queue, RequestClass
from asynccontainer.scheduler.request import Caps, Grant, Need, Request, Waiting


@dataclass(frozen=True)
class Offer:
    """A request that may start if its allocators admit it without the resources in `spoken_for`.

    If `is_what_if`, it cannot start, and they only say what it would wait for.
    """

    request: Request
    spoken_for: frozenset[str]
    is_what_if: bool = False
    # The allocator that refused its class last time. Asked first, it spares the others the work.
    refuser: str | None = None


@dataclass(frozen=True)
class Refusal:
    """The answer to an offer that the named allocator would not admit."""

    allocator: str
    waiting: Waiting


# The amount of each named resource that the request now holds, a refusal, or None if neither.
Answer = Mapping[str, Fraction] | Refusal | None


class Scheduler:
    """The queue, the accounts and the books, and the rounds that go through them."""

    def __init__(
        self, budget: Caps, quotas: Quotas, recent: Callable[[int], float] = lambda uid: 0
    ) -> None:
        self.accounts = Accounts(quotas)
        self.allocator = Allocator(budget)
        self.policy = Policy(self.accounts, recent)
        self.queue = Queue()
        # Those of the last round.
        self.reservations: list[Reservation] = []
        self._savers: dict[Account, Request] = {}

    def hold(self, grant: Grant) -> None:
        """Note what a request holds, which ends its wait."""
        self.queue.remove(grant.request.id)
        self.allocator.hold(grant)
        self.accounts.hold(grant.request)

    def release(self, id: str) -> None:
        """Note that a container holds nothing any more."""
        if grant := self.allocator.release(id):
            self.accounts.release(grant.request)

    def round(self, now: float) -> Generator[Offer, Answer, None]:
        """Make offers, in the queue's order, until none is left to make. Send each one's answer.

        Requests may come and go between an offer and its answer.
        """
        return _Round(self, now).offers()

    def reason(self, request: Request) -> str:
        """Why a request waits."""
        if obstacle := self.accounts.obstacle(request, yields=self.must_yield(request)):
            return obstacle
        shortages = []
        for name, amount in self.allocator.budgeted(request.caps).items():
            others = (each for each in self.reservations if each.request is not request)
            if amount > (free := self.allocator.free(name)):
                shortages.append(f"{show(name, amount)} ({show(name, free)} free)")
            elif any(amount > each.spare.get(name, amount) for each in others):
                shortages.append(f"{show(name, amount)} (behind an earlier request)")
        if shortages:
            return f"waiting for {' and '.join(shortages)}"
        if not (refusal := self.queue.class_of(request).refusal):
            return "waiting for its turn: earlier requests come first"
        waiting, allocator, asked = refusal
        theirs, ours = (each.needs[allocator].description for each in (asked, request))
        return waiting.message.replace(theirs, ours, 1)

    def must_yield(self, request: Request) -> bool:
        """Whether an earlier, larger request of the same owner has the room in their quota."""
        saver = self._savers.get(self.accounts.of(request.principal))
        if saver is None or self.policy.own_rank(request) <= self.policy.own_rank(saver):
            return False
        return self.accounts.is_counted(request)


class _Round:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._scheduler = scheduler
        self._allocator, self._policy = scheduler.allocator, scheduler.policy
        self._now = now
        self._reservations: list[Reservation] = []
        # Resources without a `Need` that earlier requests wait for.
        self._claims: set[str] = set()
        # The classes whose first request cannot start, with their needs as things stand.
        self._blocked: dict[RequestClass, list[Need]] = {}
        # A heap for each user, since a grant moves all of that user's classes together.
        self._candidates: dict[Account, list[tuple[Order, Request, RequestClass]]] = {}

    def offers(self) -> Generator[Offer, Answer, None]:
        scheduler, candidates = self._scheduler, self._candidates
        heads = self._heads()
        heads.sort(key=self._policy.own_rank, reverse=True)
        savers = filter(self._policy.blocks_backfill, heads)
        scheduler._savers = {scheduler.accounts.of(each.principal): each for each in savers}
        for group in scheduler.queue.classes():
            self._nominate(group, self._search(group))
        while candidates:
            account = min(candidates, key=lambda each: self._policy.rank(candidates[each][0][1]))
            _, request, group = heapq.heappop(candidates[account])
            if not candidates[account]:
                del candidates[account]
            # Grants and reservations since its nomination may have ruled it out.
            if (found := self._search(group)) is not request:
                self._nominate(group, found)
            elif (yield from self._offer(request, group)):
                self._nominate(group, self._search(group))
        scheduler.reservations = self._reservations

    def _heads(self) -> list[Request]:
        """The first request of each class, whatever its quota. Only members can be passed."""
        groups = self._scheduler.queue.classes()
        if not any(isinstance(group.sample.principal, Member) for group in groups):
            return []
        return list(filter(None, (group.first(self._policy.order) for group in groups)))

    def _nominate(self, group: RequestClass, request: Request | None) -> None:
        if request:
            heap = self._candidates.setdefault(self._scheduler.accounts.of(request.principal), [])
            heapq.heappush(heap, (self._policy.own_rank(request), request, group))

    def _search(self, group: RequestClass) -> Request | None:
        """The class's first request within its quota; once that is blocked, the first that fits."""
        room = self._scheduler.accounts.room(group.sample.principal, group.sample.gpus)
        if room is None:
            return None
        cpus, memory, pids = room
        fits = self._fitting(self._blocked[group]) if group in self._blocked else None

        def accepts(least: Least) -> bool:
            is_allowed = least.cpus <= cpus and least.memory <= memory and least.pids <= pids
            return is_allowed and (fits is None or fits(least))

        found = group.first(self._policy.order, accepts)
        return None if found and self._scheduler.must_yield(found) else found

    def _fitting(self, needs: list[Need]) -> Callable[[Least], bool]:
        rooms = [(need, self._allocator.with_room(need)) for need in needs if need.resources]

        @cache
        def has_resources(outlasted: tuple[int, ...]) -> bool:
            reservations = [self._reservations[index] for index in outlasted]
            return all(
                len(room.difference(*(each.rules_out(need) for each in reservations))) >= need.count
                for need, room in rooms
            )

        return lambda least: self._has_budget(least) and has_resources(self._outlasted(least))

    def _outlasted(self, least: Least) -> tuple[int, ...]:
        """The indexes of the reservations beyond whose start such a request could hold on."""
        end = self._now + least.time_limit
        return tuple(index for index, each in enumerate(self._reservations) if end > each.start)

    def _has_budget(self, least: Least) -> bool:
        free = self._allocator.free
        if least.cpus > free("cpus") or least.memory > free("memory"):
            return False
        outlasted = (self._reservations[index] for index in self._outlasted(least))
        return all(each.has_room_for(least.cpus, least.memory) for each in outlasted)

    def _offer(self, request: Request, group: RequestClass) -> Generator[Offer, Answer, bool]:
        """Offer it a start. Gives whether others of its class are still worth an offer."""
        least, needs = Least.of(request), request.needs
        outlasted = [self._reservations[index] for index in self._outlasted(least)]
        is_what_if = not self._has_budget(least)
        spoken_for = set(self._claims)
        for wanted in needs.values():
            if is_what_if:
                spoken_for |= wanted.resources
            else:
                spoken_for.update(*(each.rules_out(wanted) for each in outlasted))
        refuser = group.refusal[1] if group.refusal else None
        answer = yield Offer(request, frozenset(spoken_for), is_what_if, refuser)
        if isinstance(answer, Mapping):
            self._grant(Grant(request=request, held=answer, start=self._now), outlasted)
            return True
        if self._scheduler.queue.get(request.id) is not request:
            return True
        if answer and not (is_what_if and answer.waiting.need and group.refusal):
            group.refusal = answer.waiting, answer.allocator, request
        if group in self._blocked:
            return False
        if answer and not answer.waiting.resources:
            request.claims.clear()  # It waits for something else, so free GPUs stay usable.
            return False
        need = answer.waiting.need if answer else None
        if answer and need is None:
            request.claims |= answer.waiting.resources
        self._claims |= request.claims
        current = list(({**needs, answer.allocator: need} if answer and need else needs).values())
        self._reserve(request, current, is_short=bool(answer and need is None))
        self._blocked[group] = current
        return answer is None or need is not None

    def _reserve(self, request: Request, needs: list[Need], *, is_short: bool) -> None:
        """With `is_short`, it lacks something that the books do not have."""
        reservation = self._allocator.what_if(request, needs, self._now)
        if reservation is None:
            return
        earlier = self._reservations
        is_first = all(each.lacking.isdisjoint(reservation.lacking) for each in earlier)
        if is_first and (reservation.lacking or is_short or not earlier):
            earlier.append(reservation)

    def _grant(self, grant: Grant, outlasted: list[Reservation]) -> None:
        self._scheduler.hold(grant)
        for reservation in outlasted:
            reservation.deduct(self._allocator.amounts(grant))
        if heads := self._heads():
            self._policy.note_grant(grant, heads)
            for heap in self._candidates.values():  # Some may be overdue now.
                heap[:] = sorted((self._policy.own_rank(each[1]), *each[1:]) for each in heap)
