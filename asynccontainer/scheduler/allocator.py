"""The books on what is held, which can say when a request would fit without reserving anything."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from asynccontainer.errors import Error
from asynccontainer.scheduler.request import PARTS_OF_CPU, Caps, Grant, Need, Request
from asynccontainer.spec.units import show_size

# When a holder with no time limit counts as ending. It is finite, so that every limit is earlier.
FAR_FUTURE = 1e15
# The parts of a named resource. Shares are rounded down to them.
_WHOLE = 10**9
BUDGETED = ("cpus", "memory")


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """A promise to a waiting request: what it gets, and when that comes free at the latest."""

    request: Request
    start: float
    # For each resource that it gets, how much others can hold beyond the start, and their group.
    spare: dict[str, int]
    groups: Mapping[str, str]
    # The resources of which there is too little now.
    lacking: frozenset[str]

    def rules_out(self, need: Need) -> set[str]:
        """The resources on which that need, if it lasted beyond the start, would delay it."""
        return {
            name
            for name in need.resources & self.spare.keys()
            if _parts(need.amount) > self.spare[name] or need.group != self.groups[name]
        }

    def has_room_for(self, cpus: int, memory: int) -> bool:
        """Whether that much of the budget can be held beyond the start."""
        return cpus <= self.spare.get("cpus", cpus) and memory <= self.spare.get("memory", memory)

    def deduct(self, amounts: Mapping[str, int]) -> None:
        """Note that these amounts are held beyond the start."""
        for name in self.spare.keys() & amounts.keys():
            self.spare[name] = max(self.spare[name] - amounts[name], 0)


class Allocator:
    """What the engine's containers hold: of the CPU and memory budget, and of named resources.

    The budget is kept here alone. For GPUs, the isolator's `admit` has the last word.
    """

    def __init__(self, budget: Caps) -> None:
        self._totals = {name: total for name in BUDGETED if (total := int(getattr(budget, name)))}
        self.grants: dict[str, Grant] = {}
        self._holders: dict[str, dict[Grant, int]] = defaultdict(dict)
        self._used: dict[str, int] = defaultdict(int)

    def check(self, caps: Caps) -> None:
        """Refuse caps that exceed the whole budget."""
        for name, amount in self.budgeted(caps).items():
            if amount > self._totals[name]:
                raise Error(
                    f"the spec asks for {show(name, amount)}, but the engine has "
                    f"{show(name, self._totals[name])} in all\n"
                    f"Lower resources.{name}, or raise it in --resources."
                )

    def budgeted(self, caps: Caps) -> dict[str, int]:
        """What these caps take of the budget."""
        return {name: amount for name in self._totals if (amount := getattr(caps, name))}

    def amounts(self, grant: Grant) -> dict[str, int]:
        """All that a grant holds."""
        named = {name: _parts(amount) for name, amount in grant.held.items()}
        return named | self.budgeted(grant.request.caps)

    def hold(self, grant: Grant) -> None:
        """Enter a grant in the books."""
        self.release(grant.request.id)
        self.grants[grant.request.id] = grant
        for name, amount in self.amounts(grant).items():
            self._holders[name][grant] = amount
            self._used[name] += amount

    def release(self, id: str) -> Grant | None:
        """Take a container's grant out of the books."""
        if grant := self.grants.pop(id, None):
            for name in self.amounts(grant):
                self._used[name] -= self._holders[name].pop(grant)
        return grant

    def free(self, name: str) -> float:
        """How much of the budget's `cpus` or `memory` is free."""
        return max(self._totals[name] - self._used[name], 0) if name in self._totals else math.inf

    def with_room(self, need: Need) -> set[str]:
        """The need's resources that have room for it now."""
        amount = _parts(need.amount)
        return {name for name in need.resources if self._room(name, need) >= amount}

    def what_if(self, request: Request, needs: Iterable[Need], now: float) -> Reservation | None:
        """The resources that come free soonest for the request. None if they never would."""
        budget, needs = self.budgeted(request.caps), [each for each in needs if each.resources]
        times = {name: self._when_free(name, amount, None, now) for name, amount in budget.items()}
        start = max([now, *times.values()])
        lacking = {name for name, moment in times.items() if moment > now}
        for need in needs:
            amount = _parts(need.amount)
            times |= {name: self._when_free(name, amount, need, now) for name in need.resources}
            soonest = sorted(times[name] for name in need.resources)[need.count - 1 :]
            moment = soonest[0] if soonest else math.inf
            start = max(start, moment)
            lacking |= need.resources if moment > now else set()
        if start == math.inf:
            return None
        spare = {name: self._spare(name, amount, None, start) for name, amount in budget.items()}
        groups = {}
        for need in needs:
            ready = [name for name in sorted(need.resources) if times[name] <= start]
            # Of those that are free by a known time, the last to come free leave the fewest idle.
            ready.sort(key=times.__getitem__, reverse=start < FAR_FUTURE)
            for name in ready[: need.count]:
                spare[name] = self._spare(name, _parts(need.amount), need, start)
                groups[name] = need.group
        return Reservation(
            request=request, start=start, spare=spare, groups=groups, lacking=frozenset(lacking)
        )

    def end_of(self, grant: Grant) -> float:
        """When a grant is over at the latest."""
        # Those with no limit end one by one, so that a reservation counts on no more than it must.
        return min(grant.start + grant.request.time_limit, FAR_FUTURE + grant.request.sequence)

    def _room(self, name: str, need: Need | None) -> int:
        if need is None:
            return self._totals[name] - self._used[name]
        return _WHOLE - self._used[name] - _parts(need.taken.get(name, 0))

    def _when_free(self, name: str, amount: int, need: Need | None, now: float) -> float:
        room = self._room(name, need)
        if room >= amount:
            return now
        ends = [(self.end_of(grant), held) for grant, held in self._holders[name].items()]
        ends.append((2 * FAR_FUTURE, _parts(need.taken.get(name, 0)) if need else 0))
        for end, held in sorted(ends):
            if (room := room + held) >= amount:
                return max(end, math.nextafter(now, math.inf))
        return math.inf

    def _spare(self, name: str, amount: int, need: Need | None, start: float) -> int:
        holders = self._holders[name].items()
        freed = sum(held for grant, held in holders if self.end_of(grant) <= start)
        return max(self._room(name, need) + freed - amount, 0)


def show(name: str, amount: float) -> str:
    """An amount of the budget in words, such as "2 CPUs"."""
    if name == "memory":
        return f"{show_size(int(amount))} of memory"
    return f"{amount / PARTS_OF_CPU:g} CPU{'' if amount == PARTS_OF_CPU else 's'}"


def _parts(amount: Fraction | int) -> int:
    return amount.numerator * _WHOLE // amount.denominator
