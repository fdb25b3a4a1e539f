"""Serial admission, in the policy's order and within each user's quota.

One user's requests for the same things stand in one line, and only the head of each line is asked
about. So a grant costs the same however long the queue is.
"""

import asyncio
import heapq
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from fractions import Fraction

from asynccontainer.errors import Error
from asynccontainer.isolators import Isolator, Waiting, Workload
from asynccontainer.isolators.runner import HookRunner
from asynccontainer.scheduler.accounting import Account, Accounts
from asynccontainer.scheduler.policy import FairShare
from asynccontainer.tasks import Notifier


@dataclass(eq=False)
class Ticket:
    """One container's place. `on_change` is called when there is news for it."""

    workload: Workload
    priority: int
    sequence: int
    # What it counts against the quota.
    gpus: Fraction
    line: "Line"
    on_change: Callable[[], None]
    admitted: bool = False
    failure: Error | None = None
    must_wait: bool = False
    has_left: bool = False
    # All that it has ever waited for, or requests for each thing in turn could starve it.
    claims: set[str] = field(default_factory=set)
    is_over_quota: bool = False
    # The policy's notes. Only the head of a line becomes overdue, so the line stays in order.
    passes: int = 0
    passes_by_owner: int = 0
    is_overdue: bool = False

    def __lt__(self, other: "Ticket") -> bool:
        """The order among one user's tickets."""
        ours = -self.priority, not self.is_overdue, self.sequence
        return ours < (-other.priority, not other.is_overdue, other.sequence)


@dataclass(eq=False)
class Line:
    shape: Hashable
    account: Account
    heap: list[Ticket] = field(default_factory=list)
    message: str | None = None
    # Asked first next time, so that the others need not reserve in vain.
    refuser: Isolator | None = None

    def head(self) -> Ticket | None:
        while self.heap and self.heap[0].has_left:
            heapq.heappop(self.heap)
        return self.heap[0] if self.heap else None


class Queue:
    def __init__(self, hooks: HookRunner, accounts: Accounts | None = None) -> None:
        self._hooks = hooks
        self.accounts = accounts or Accounts()
        hooks.before_release = self.accounts.release
        self.policy = FairShare(self.accounts)
        self._lines: dict[Hashable, Line] = {}
        self._arrivals: list[Ticket] = []
        self._woken = asyncio.Event()
        self._asking_about: Workload | None = None
        self._asked = Notifier()
        self._has_new_quotas = False
        self.is_paused = False

    def enter(
        self,
        workload: Workload,
        sequence: int,
        on_change: Callable[[], None],
        gpus: Fraction = Fraction(0),
    ) -> Ticket:
        accounts, admitters = self.accounts, self._hooks.implementers("admit")
        # The whole member, since its groups decide its quota and may differ between its logins.
        asked = (each._asks_for(workload) for each in admitters)
        shape = workload.member, workload.spec.containerizer, *asked
        line = self._lines.setdefault(shape, Line(shape, accounts.of(workload)))
        ticket = Ticket(workload, accounts.priority(workload), sequence, gpus, line, on_change)
        heapq.heappush(line.heap, ticket)
        self._arrivals.append(ticket)
        self.wake()
        return ticket

    def leave(self, ticket: Ticket) -> None:
        if not ticket.has_left:
            ticket.has_left = True
            self.wake()

    async def done_with(self, workload: Workload) -> None:
        """Wait out an admission that is under way, so that what it reserves can be released."""
        await self._asked.until(lambda: self._asking_about is not workload)

    def wake(self) -> None:
        self._woken.set()

    def take_up_quotas(self) -> None:
        self._has_new_quotas = True
        self.wake()

    async def serve(self) -> None:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self._has_new_quotas:
                self._reorder()
            await self._go_through()

    def _reorder(self) -> None:
        self._has_new_quotas = False
        for line in self._lines.values():
            for ticket in line.heap:
                ticket.priority = self.accounts.priority(ticket.workload)
            heapq.heapify(line.heap)

    async def _go_through(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        # A heap for each user, since a grant moves all of that user's lines together.
        heads: dict[Account, list[Ticket]] = {}
        for line in list(self._lines.values()):
            if head := self._head(line):
                heapq.heappush(heads.setdefault(line.account, []), head)
        spoken_for: set[str] = set()
        saving: set[Account] = set()
        while heads and not self.is_paused:
            account = min(heads, key=lambda each: self.policy.rank(heads[each][0]))
            ticket = heapq.heappop(heads[account])
            if not ticket.has_left:
                await self._consider(ticket, spoken_for, account in saving)
            if not ticket.has_left:
                spoken_for |= ticket.claims
                if self.policy.saves_up(ticket):
                    saving.add(account)
            elif successor := self._head(ticket.line):
                heapq.heappush(heads[account], successor)
            if ticket.admitted and self.accounts.has_members:
                self.policy.note_grant(ticket, filter(None, map(Line.head, self._lines.values())))
                for heap in heads.values():  # Some may be overdue now.
                    heapq.heapify(heap)
            if not heads[account]:
                del heads[account]
        for ticket in arrivals:
            if not ticket.has_left and not self.is_paused:
                ticket.failure = self.accounts.refusal_to_wait(ticket.workload)
                ticket.has_left = ticket.failure is not None
                ticket.must_wait = not ticket.has_left
                ticket.on_change()

    def _head(self, line: Line) -> Ticket | None:
        head = line.head()
        if head is None:
            del self._lines[line.shape]
        return head

    async def _consider(self, ticket: Ticket, spoken_for: set[str], yields: bool) -> None:
        line = ticket.line
        self._asking_about = ticket.workload
        obstacle = self.accounts.obstacle(ticket.workload, ticket.gpus, yields)
        ticket.is_over_quota = obstacle is not None
        try:
            if obstacle:
                waiting: Waiting | None = Waiting(message=obstacle)
            else:
                waiting = await self._reserve(ticket, frozenset(spoken_for))
        except Error as error:
            ticket.failure, ticket.has_left = error, True
        else:
            if waiting is None:
                ticket.admitted = ticket.has_left = True
                self.accounts.hold(ticket.workload, ticket.gpus)
            else:
                # One that waits for nothing of the queue's keeps nothing idle meanwhile.
                ticket.claims = ticket.claims | waiting.resources if waiting.resources else set()
                if line.message == waiting.message:
                    return
                line.message = waiting.message
        finally:
            self._asking_about = None
            self._asked.fire()
        ticket.on_change()

    async def _reserve(self, ticket: Ticket, spoken_for: frozenset[str]) -> Waiting | None:
        """All or nothing. After a failure, the container's clean-up releases."""
        hooks, workload, line = self._hooks, ticket.workload, ticket.line
        holders: list[Isolator] = []
        admitters = hooks.serving("admit", workload)
        for isolator in sorted(
            admitters, key=lambda each: (not each._admits_first, each is not line.refuser)
        ):
            answers = await hooks.phase("admit", workload, spoken_for, among=[isolator])
            waiting: Waiting | None = answers[isolator.name]
            if waiting is None:
                holders.append(isolator)
                continue
            line.refuser = isolator
            await hooks.phase("release", workload, among=holders)
            return waiting
        return None
