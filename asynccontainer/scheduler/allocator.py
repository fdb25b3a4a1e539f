"""The CPUs and memory that the settings let an engine hand out."""

from collections.abc import Set

from asynccontainer.errors import Error
from asynccontainer.isolators.base import Waiting, Workload
from asynccontainer.settings import Settings

# CPUs are counted in whole parts, so that ten times 0.1 is 1.
_PARTS_OF_CPU = 100_000


def show_size(size: int) -> str:
    return f"{size / (1 << 30):.4g} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.4g} MiB"


def _show(name: str, amount: int) -> str:
    if name == "memory":
        return f"{show_size(amount)} of memory"
    return f"{amount / _PARTS_OF_CPU:g} CPU{'' if amount == _PARTS_OF_CPU else 's'}"


def _amounts(cpus: float | None, memory: int | None) -> dict[str, int]:
    both = {"cpus": cpus and round(cpus * _PARTS_OF_CPU), "memory": memory}
    return {name: int(amount) for name, amount in both.items() if amount}


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._totals = _amounts(settings.cpus, settings.memory)
        self._held: dict[str, dict[str, int]] = {}

    def check(self, workload: Workload) -> None:
        for name, amount in self.request(workload).items():
            if amount > self._totals[name]:
                raise Error(
                    f"the spec asks for {_show(name, amount)}, but the engine has "
                    f"{_show(name, self._totals[name])} in all\n"
                    f"Lower resources.{name}, or raise it in --resources."
                )

    def admit(self, workload: Workload, spoken_for: Set[str]) -> Waiting | None:
        if workload.id in self._held:
            return None
        self.check(workload)  # The settings may have shrunk since it was queued.
        request = self.request(workload)
        reasons = []
        for name, amount in request.items():
            free = self._totals[name] - sum(held.get(name, 0) for held in self._held.values())
            if amount > free:
                reasons.append(f"{_show(name, amount)} ({_show(name, max(free, 0))} free)")
            elif name in spoken_for:
                reasons.append(f"{_show(name, amount)} (behind an earlier request)")
        if reasons:
            # All that it needs, or later requests could take the CPUs and the memory by turns.
            message = f"waiting for {' and '.join(reasons)}"
            return Waiting(message=message, resources=frozenset(request))
        self.hold(workload)
        return None

    def hold(self, workload: Workload) -> None:
        if request := self.request(workload):
            self._held[workload.id] = request

    def release(self, workload: Workload) -> None:
        self._held.pop(workload.id, None)

    def request(self, workload: Workload) -> dict[str, int]:
        caps = workload.spec.resources
        amounts = _amounts(caps.cpus, caps.memory)
        return {name: amount for name, amount in amounts.items() if name in self._totals}
