"""What is counted from the engine's events: waiting times, launch times and ends."""

from contextlib import aclosing, suppress
from datetime import datetime

from prometheus_client import CollectorRegistry, Counter, Histogram

from asynccontainer.engine.service import LocalService
from asynccontainer.errors import Error
from asynccontainer.status import Event, Reason, State

PREFIX = "asynccontainer_"

_WAITS = (0.01, 0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600)
_LAUNCHES = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Timings:
    """Histograms and counters that are fed from events, and so cost a launch nothing."""

    def __init__(self, service: LocalService, after: int) -> None:
        self._service = service
        self._after = after
        self.registry = registry = CollectorRegistry()
        self._waits = Histogram(
            f"{PREFIX}queue_wait_seconds",
            "From entering the queue to admission, for first attempts.",
            buckets=_WAITS,
            registry=registry,
        )
        self._launches = Histogram(
            f"{PREFIX}launch_seconds",
            "From admission until the command runs.",
            buckets=_LAUNCHES,
            registry=registry,
        )
        self._ends = Counter(
            f"{PREFIX}containers_ended", "Containers that ended.", ["reason"], registry=registry
        )
        for reason in Reason:  # A rate needs the zero before the first.
            self._ends.labels(reason)
        # Unix times, by container.
        self.queued: dict[str, float] = {}
        self._admitted: dict[str, float] = {}

    async def follow(self) -> None:
        """Count events until the engine closes."""
        while True:
            self.queued = {
                status.id: _seconds(status.created)
                for status in await self._service.containers()
                if status.state is State.QUEUED and not status.restarts
            }
            self._admitted.clear()
            with suppress(Error):  # It fell behind the events that are kept.
                async with aclosing(self._service.events(self._after)) as events:
                    async for event in events:
                        self._note(event)
                return
            self._after = await self._service.last_event()

    def _note(self, event: Event) -> None:
        id, moment = event.id, _seconds(event.time)
        match event.state:
            case State.QUEUED if not event.restarts and not event.reason:
                self.queued.setdefault(id, moment)
            case State.PREPARING:
                if id in self.queued:
                    self._waits.observe(max(moment - self.queued.pop(id), 0))
                self._admitted[id] = moment
            case State.RUNNING if id in self._admitted:
                self._launches.observe(max(moment - self._admitted.pop(id), 0))
            case State.DESTROYING | State.TERMINATED:
                self.queued.pop(id, None)
                self._admitted.pop(id, None)
        if event.state is State.TERMINATED and event.reason:
            self._ends.labels(event.reason).inc()


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
