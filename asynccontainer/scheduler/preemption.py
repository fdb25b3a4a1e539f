"""Whom a request may preempt, and the fewest of them that make room for it."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from asynccontainer.scheduler.accounting import Account, Accounts
from asynccontainer.scheduler.allocator import WhatIf
from asynccontainer.scheduler.policy import Policy
from asynccontainer.scheduler.request import Grant, Request

# The longest grace of a container that runs beyond its owner's quota.
BORROWER_GRACE_SECONDS = 60
# How many sets of victims are tried, in the search for a smaller one.
_MOST_SETS = 500


class Preemption(NamedTuple):
    """The decision to stop `victim` for `request`, with so many seconds of grace."""

    victim: Grant
    request: Request
    grace: float


def borrowers(preemptible: Iterable[Grant], accounts: Accounts) -> set[Grant]:
    """The grants that hold GPUs beyond their owner's quota."""
    by_owner: dict[Account, list[Grant]] = defaultdict(list)
    for grant in preemptible:
        if grant.request.gpus:
            by_owner[accounts.of(grant.request.principal)].append(grant)
    found = set()
    for grants in by_owner.values():
        excess = accounts.excess(grants[-1].request.principal)
        for grant in sorted(grants, key=lambda each: (not each.is_leaving, _worth(each))):
            if excess > 0:
                found.add(grant)
                excess -= grant.request.gpus
    return found


def candidates(
    request: Request, preemptible: Iterable[Grant], borrowing: Set[Grant], policy: Policy
) -> dict[Grant, float]:
    """Those that must give way to a request within its quota, and the grace of each."""
    found = {}
    for grant in preemptible:
        theirs = grant.request
        is_equal = theirs.priority == request.priority
        if grant in borrowing:
            found[grant] = min(theirs.grace, BORROWER_GRACE_SECONDS)
        elif theirs.priority < request.priority or (is_equal and policy.has_passed(grant, request)):
            found[grant] = theirs.grace
    return found


def fewest_victims(
    what_if: WhatIf, among: Collection[Grant], moment: float, ends: Mapping[Grant, float]
) -> list[Grant]:
    """The fewest that make room by then, of the lowest priority, that started last.

    The request must fit by then once all of them have gone.
    """
    frees: dict[Grant, dict[str, int]] = defaultdict(dict)
    for name, holders in what_if.holders.items():
        for grant, held in holders.items():
            if grant in among and grant not in ends and grant.end > moment:
                frees[grant][name] = held

    def changed(rooms: dict[str, int], grants: Iterable[Grant], sign: int = 1) -> dict[str, int]:
        rooms = dict(rooms)
        for grant in grants:
            for name, held in frees[grant].items():
                rooms[name] += sign * held
        return rooms

    order, before = sorted(frees, key=_worth), what_if.rooms_at(moment, ends)
    most = rooms = changed(before, order)
    victims = []
    for grant in reversed(order):
        if what_if.fits(spared := changed(rooms, [grant], -1)):
            rooms = spared
        else:
            victims.append(grant)
    # None of these can be spared, but fewer and larger ones may free as much.
    needed = [each for each in victims if not what_if.fits(changed(most, [each], -1))]
    others, before = [each for each in order if each not in needed], changed(before, needed)
    sizes = range(1, len(victims) - len(needed))
    sets = (each for size in sizes for each in itertools.combinations(others, size))
    smaller = [
        each for each in itertools.islice(sets, _MOST_SETS) if what_if.fits(changed(before, each))
    ]
    if not smaller:
        return victims
    return [*needed, *min(smaller, key=lambda each: (len(each), [*map(_worth, each[::-1])]))]


def _worth(grant: Grant) -> tuple[float, ...]:
    """What sorts grants so that the first to be preempted comes first."""
    return grant.request.priority, -grant.start, -grant.request.sequence
