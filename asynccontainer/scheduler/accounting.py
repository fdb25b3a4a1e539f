"""What each user has in the engine now, and whether its quota leaves room for more."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from asynccontainer.auth.principal import Member
from asynccontainer.auth.quotas import Quota, Quotas
from asynccontainer.errors import Error
from asynccontainer.isolators import Workload
from asynccontainer.scheduler.allocator import show_size

_BOUNDLESS = Quota(queued=None, priority=(1 << 31) - 1)
_REMEDY = "or ask the administrator for a higher quota"
# The caps in a spec that count against the quota of the same name.
_CAPS = ("cpus", "memory", "pids")


@dataclass(eq=False)
class Account:
    uid: int
    # Those that have no outcome yet, and those that hold a reservation, with what each counts.
    live: set[Workload] = field(default_factory=set)
    held: dict[Workload, dict[str, Fraction]] = field(default_factory=dict)
    # The sums over `held`, by the key of the quota.
    used: dict[str, Fraction] = field(default_factory=lambda: defaultdict(Fraction))

    @property
    def gpus(self) -> Fraction:
        return self.used["gpus"]

    @property
    def waiting(self) -> int:
        return len(self.live) - sum(each in self.live for each in self.held)


class Accounts:
    """`recent` gives what a user id has lately used."""

    def __init__(
        self, quotas: Quotas | None = None, recent: Callable[[int], float] = lambda uid: 0
    ) -> None:
        self.recent = recent
        self._own = Account(os.geteuid())
        self._accounts = {self._own.uid: self._own}
        self.use(quotas or Quotas())

    def use(self, quotas: Quotas) -> None:
        self.quotas = quotas
        self._known: dict[Member, Quota] = {}

    @property
    def has_members(self) -> bool:
        return len(self._accounts) > 1

    def of(self, workload: Workload) -> Account:
        if (member := workload.member) is None:
            return self._own
        if member.uid not in self._accounts:
            self._accounts[member.uid] = Account(member.uid)
        return self._accounts[member.uid]

    def quota(self, workload: Workload) -> Quota:
        if (member := workload.member) is None:
            return _BOUNDLESS
        if member not in self._known:
            self._known[member] = self.quotas.of(member)
        return self._known[member]

    def enter(self, workload: Workload) -> None:
        self.of(workload).live.add(workload)

    def leave(self, workload: Workload) -> None:
        self.of(workload).live.discard(workload)

    def hold(self, workload: Workload, gpus: Fraction) -> None:
        self.release(workload)
        account = self.of(workload)
        account.held[workload] = amounts = _amounts(workload, gpus)
        for key, amount in amounts.items():
            account.used[key] += amount

    def release(self, workload: Workload) -> None:
        account = self.of(workload)
        for key, amount in account.held.pop(workload, {}).items():
            account.used[key] -= amount

    def priority(self, workload: Workload) -> int:
        return min(workload.spec.priority, self.quota(workload).priority)

    def check_new(self, workload: Workload) -> None:
        """Refuse a submission that its quota rules out. It is not entered yet."""
        quota, priority = self.quota(workload), workload.spec.priority
        # 0 is what a spec has that says nothing. Under a negative quota it is lowered instead.
        if priority and priority > quota.priority:
            raise Error(
                f"priority {priority} is above {_name(workload, 'priority', quota.priority)}\n"
                f"Give a lower priority, {_REMEDY}."
            )
        if quota.containers == 0:
            raise Error(
                f"{_name(workload, 'containers', 0)} allows none\n"
                "Ask the administrator for a higher quota."
            )
        # Under a quota of 0 it may still run at once.
        if quota.queued is not None and self.of(workload).waiting >= max(quota.queued, 1):
            raise _full_queue(workload, quota.queued)

    def check_size(self, workload: Workload, gpus: Fraction) -> None:
        for key, (amount, most) in self._counted(workload, gpus).items():
            if amount > most:
                raise Error(
                    f"a request for {_count(key, amount)} can never fit "
                    f"{_name(workload, key, float(most))}\nAsk for less, {_REMEDY}."
                )

    def refusal_to_wait(self, workload: Workload) -> Error | None:
        return _full_queue(workload, 0) if self.quota(workload).queued == 0 else None

    def could_fit(self, workload: Workload, gpus: Fraction) -> bool:
        return all(amount <= most for amount, most in self._counted(workload, gpus).values())

    def compete(self, first: tuple[Workload, Fraction], second: tuple[Workload, Fraction]) -> bool:
        """Whether `second` uses a quota that is too full for `first`. Each comes with its GPUs."""
        used, taken = self.of(first[0]).used, self._counted(*second)
        return any(
            key in taken and used[key] + amount > most
            for key, (amount, most) in self._counted(*first).items()
        )

    def obstacle(self, workload: Workload, gpus: Fraction, yields: bool = False) -> str | None:
        """The waiting message, if a quota binds. With `yields`, an earlier request has the room."""
        quota, account = self.quota(workload), self.of(workload)
        if quota.containers is not None and len(account.held) >= quota.containers:
            name = _name(workload, "containers", quota.containers)
            return f"waiting for room in {name}: {len(account.held)} in use"
        for key, (amount, most) in self._counted(workload, gpus).items():
            if yields or account.used[key] + amount > most:
                cause = (
                    f"it needs {_count(key, amount)}, with {_show(key, account.used[key])} in use"
                )
                if yields:
                    cause = "an earlier, larger request comes first"
                return f"waiting for room in {_name(workload, key, float(most))}: {cause}"
        return None

    def _counted(self, workload: Workload, gpus: Fraction) -> dict[str, tuple[Fraction, Fraction]]:
        """For each quota that the request counts against: its amount, and the quota."""
        quota = self.quota(workload)
        return {
            key: (amount, _exact(most))
            for key, amount in _amounts(workload, gpus).items()
            if (most := getattr(quota, key)) is not None
        }


def _amounts(workload: Workload, gpus: Fraction) -> dict[str, Fraction]:
    caps = {key: getattr(workload.spec.resources, key) for key in _CAPS if workload.member}
    return ({"gpus": gpus} if gpus else {}) | {key: _exact(cap) for key, cap in caps.items() if cap}


def _exact(number: float) -> Fraction:
    return Fraction(str(number))  # As written: 0.3 is three tenths.


def _name(workload: Workload, key: str, value: float) -> str:
    assert workload.member
    shown = show_size(int(value)) if key == "memory" else f"{value:.10g}"
    return f"{workload.member.name}'s quota ({key} = {shown})"


def _show(key: str, amount: Fraction) -> str:
    if key == "memory":
        return show_size(int(amount))
    return f"{float(amount):.3g}" if key == "gpus" else f"{float(amount):.10g}"


def _count(key: str, amount: Fraction) -> str:
    if key == "memory":
        return f"{_show(key, amount)} of memory"
    noun = {"gpus": "GPU", "cpus": "CPU", "pids": "pid"}[key]
    return f"{_show(key, amount)} {noun}{'' if amount == 1 else 's'}"


def _full_queue(workload: Workload, most: int) -> Error:
    return Error(
        f"{_name(workload, 'queued', most)} lets no more requests wait\n"
        f"Try again when fewer wait or run, {_REMEDY}."
    )
