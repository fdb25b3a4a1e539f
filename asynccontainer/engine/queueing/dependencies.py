"""Dependencies: holding a container back until the conditions of its `after` are met.

A target that has been removed counts as having met them. That is safe, because whatever else its
end implies is in its dependents' records by the commit that removes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from asynccontainer.engine.arrays import setbacks_of
from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.index import ContainerIndex
from asynccontainer.engine.store.record import Dependency, Setbacks
from asynccontainer.isolators import Verdict
from asynccontainer.status import Reason, State

_VERBS = {
    "succeeded": "succeed",
    "failed": "fail",
    "ended": "end",
    "started": "start",
    "healthy": "be healthy",
}
_MOST_NAMED = 3


@dataclass
class _Target:
    """What has become of a container, or of all members of an array, and who waits for it."""

    unended: set[str]
    unstarted: set[str]
    setbacks: Setbacks
    # Those that are not healthy now, and why the first of them never will be.
    unhealthy: set[str] = field(default_factory=set)
    no_health: str | None = None
    dependents: dict[ManagedContainer, None] = field(default_factory=dict)

    def note(self, container: ManagedContainer) -> bool:
        """Take in a container's present state, and say whether that can decide a condition."""
        before, record = self._summary(), container.record
        outcome = record.outcome if container.has_ended else None
        if container.is_running or record.previous_start or (outcome and outcome.ran):
            self.unstarted.discard(container.id)
        if outcome:
            self.unended.discard(container.id)
            self.setbacks |= setbacks_of(record)
        self._note_health(container)
        return self._summary() != before

    def _note_health(self, container: ManagedContainer) -> None:
        name = container.record.name
        if container.health == "healthy" and container.state is not State.PAUSED:
            self.unhealthy.discard(container.id)
        else:
            self.unhealthy.add(container.id)
        if container.has_ended:
            self.no_health = self.no_health or f"{name} has ended"
        elif container.lacks_health_check:
            self.no_health = self.no_health or f"{name} has no health check"

    def is_met(self, dependency: Dependency) -> bool:
        """Whether a condition holds that `obstacle` does not rule out."""
        if dependency.condition == "healthy":
            return not self.unhealthy
        return not (self.unstarted if dependency.condition == "started" else self.unended)

    def obstacle(self, dependency: Dependency) -> str | None:
        """Why the condition can no longer be met, if that is so."""
        no_success, no_start = self.setbacks.no_success, self.setbacks.no_start
        if dependency.condition == "failed" and not self.unended:
            return no_success or f"{dependency.name} succeeded"
        causes = {"succeeded": no_success, "started": no_start, "healthy": self.no_health}
        return causes.get(dependency.condition)

    def _summary(self) -> tuple[object, ...]:
        waits = bool(self.unended), bool(self.unstarted), bool(self.unhealthy)
        return *waits, self.setbacks, self.no_health


class Dependencies:
    """The containers and arrays that others wait for."""

    def __init__(self, index: ContainerIndex) -> None:
        self._index = index
        self._targets: dict[str, _Target] = {}

    def link(self, containers: Iterable[ManagedContainer]) -> None:
        """Begin to watch what these containers wait for."""
        dependents: dict[str, list[ManagedContainer]] = {}
        for container in containers:
            for id in {each.target for each in container.record.after if not container.has_ended}:
                dependents.setdefault(id, []).append(container)
        for id, waiting in dependents.items():
            target = self._target(id)
            target.dependents |= dict.fromkeys(waiting)
            for container in waiting:
                self._judge(container, id, target)

    def on_transition(self, container: ManagedContainer) -> None:
        """Decide what can be decided, now that a container has changed its phase."""
        array = container.record.array
        for id in (container.id, array.id) if array else (container.id,):
            if (target := self._targets.get(id)) and target.note(container):
                for dependent in list(target.dependents):
                    self._judge(dependent, id, target)
        if container.has_ended:
            for dependency in container.record.after:
                self._unlink(container, dependency.target)

    def on_start(self, container: ManagedContainer) -> None:
        """Take back what an earlier end of a container implied, as it is started again."""
        array = container.record.array
        for id in (container.id, array.id) if array else (container.id,):
            if stale := self._targets.pop(id, None):
                self._target(id).dependents = stale.dependents

    def _target(self, id: str) -> _Target:
        if id not in self._targets:
            array, single = self._index.arrays.get(id), self._index.get(id)
            members = array.members if array else {id: single} if single else {}
            setbacks = array.setbacks if array else Setbacks()
            target = self._targets[id] = _Target(set(members), set(members), setbacks)
            for member in members.values():
                target.note(member)
        return self._targets[id]

    def _judge(self, container: ManagedContainer, id: str, target: _Target) -> None:
        record = container.record
        for dependency in [each for each in record.after if each.target == id]:
            if dependency.condition == "failed" and target.setbacks.has_failed:
                dependency.condition = "ended"  # The member that failed may be removed first.
                container.save_soon()
            if not (obstacle := target.obstacle(dependency)):
                if target.is_met(dependency):
                    record.after.remove(dependency)
                    container.save_soon()  # Once the target is removed, anybody can take its id.
            elif not (record.cancellation or record.outcome):
                verb = _VERBS[dependency.condition]
                record.cancellation = f"it waited for {dependency.name} to {verb}, but {obstacle}"
                container.save_soon()
                container.end(cancellation_of(container))
        if all(each.target != id for each in record.after):
            self._unlink(container, id)
        container.changed.fire()

    def _unlink(self, container: ManagedContainer, id: str) -> None:
        if target := self._targets.get(id):
            target.dependents.pop(container, None)
            if not target.dependents:
                del self._targets[id]


def cancellation_of(container: ManagedContainer) -> Verdict:
    """The verdict on a container whose `after` can no longer be met."""
    return Verdict(reason=Reason.CANCELLED, message=container.record.cancellation or "")


def describe(dependencies: list[Dependency]) -> str:
    """The message of a container that waits for these."""
    named = [f"{each.name} to {_VERBS[each.condition]}" for each in dependencies[:_MOST_NAMED]]
    more = len(dependencies) - len(named)
    return f"waiting for {', '.join(named)}{f' and {more} more' if more else ''}"
