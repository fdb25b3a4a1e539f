"""The queue's order: by priority, then the user who holds and has used the least, then arrival.

Under `short-first`, the time waited over the `timeout` takes the place of arrival.

Users' places change with every grant, so a large request might never stay first for long enough.
One that has been passed often is overdue, and stays ahead of its equals until it is admitted.
"""

from collections.abc import Callable, Iterable

from asynccontainer.auth.principal import uid_of
from asynccontainer.scheduler.accounting import Accounts
from asynccontainer.scheduler.allocator import BUDGETED
from asynccontainer.scheduler.queue import Least, Order
from asynccontainer.scheduler.request import Grant, Request

MOST_PASSES = 8


class Policy:
    """Who goes first. `recent` gives the GPU time that a user id has lately used."""

    def __init__(
        self, accounts: Accounts, recent: Callable[[int], float], is_short_first: bool
    ) -> None:
        self._accounts = accounts
        self.recent = recent
        self.is_short_first = is_short_first
        # The time for which the order holds.
        self.now = 0.0

    def order(self, least: Least) -> Order:
        """The order among one user's requests, lowest first."""
        if not self.is_short_first:
            return least.urgency, least.sequence
        return least.urgency, min(least.since - self.now, 0) / least.timeout, least.sequence

    def own_rank(self, request: Request) -> Order:
        """Like `order`, with overdue requests first among their priority."""
        urgency, *rest = self.order(Least.of(request))
        return (urgency, 0, request.sequence) if is_overdue(request) else (urgency, 1, *rest)

    def rank(self, request: Request) -> Order:
        """The order among all requests. It agrees with `own_rank`."""
        own = self.own_rank(request)
        if is_overdue(request):
            return own
        account = self._accounts.of(request.principal)
        share = float(account.gpus), self.recent(account.uid), len(account.held)
        return *own[:2], *share, *own[2:]

    def has_passed(self, grant: Grant, request: Request) -> bool:
        """Whether a holder was backfilled ahead of that request.

        A grant names only the first of each class, and its owner's others are told by their order.
        """
        if request.id in grant.passed:
            return True
        is_own = uid_of(request.principal) == uid_of(grant.request.principal)
        is_ahead = self.own_rank(request) < self.own_rank(grant.request)
        return bool(grant.passed) and is_own and is_ahead

    def note_grant(self, grant: Grant, heads: Iterable[Request]) -> None:
        """Count a pass for each user's first request that wanted the same, and had come earlier."""
        granted, accounts = grant.request, self._accounts
        taken = {*grant.held, *granted.claims, *_capped(granted)}
        passed: dict[int, Request] = {}
        for head in sorted(heads, key=self.own_rank):
            if head.priority != granted.priority or head.sequence > granted.sequence:
                continue
            account, is_over_quota = accounts.of(head.principal), accounts.obstacle(head)
            if account is accounts.of(granted.principal):
                head.passes_by_owner += bool(is_over_quota and accounts.compete(head, granted))
            elif not is_over_quota and not taken.isdisjoint(wanted_by(head)):
                passed.setdefault(account.uid, head)
        for head in passed.values():
            head.passes += 1

    def blocks_backfill(self, request: Request) -> bool:
        """Whether its owner's later requests must now leave it room in their quota."""
        is_due = request.passes_by_owner >= MOST_PASSES and self._accounts.obstacle(request)
        return bool(is_due) and self._accounts.could_fit(request)


def make_overdue(request: Request) -> None:
    """Keep a request ahead of its equals, until it is admitted."""
    request.passes = MOST_PASSES


def is_overdue(request: Request) -> bool:
    """Whether other users' later requests have passed it too often."""
    return request.passes >= MOST_PASSES


def _capped(request: Request) -> set[str]:
    return {name for name in BUDGETED if getattr(request.caps, name)}


def wanted_by(request: Request) -> set[str]:
    """The names of all resources that could serve a request."""
    named = (need.resources for need in request.needs.values())
    return request.claims.union(_capped(request), *named)
