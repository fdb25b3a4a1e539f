"""Admission: putting the scheduler's offers to the isolators, one at a time."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.errors import Error
from asynccontainer.isolators import Isolator
from asynccontainer.scheduler.request import Caps, Grant, Request
from asynccontainer.scheduler.scheduler import Answer, Offer, Refusal, Scheduler
from asynccontainer.tasks import Notifier


@dataclass(eq=False)
class QueueEntry:
    """A container's place in the queue, and what admission has decided about it so far."""

    container: ManagedContainer
    request: Request
    # True once a round has passed it over.
    must_wait: bool = False
    failure: Error | None = None
    # The reason that its watchers last heard of.
    told: str | None = None


class Admission:
    """The engine's end of the scheduler. It holds a round whenever it is woken."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._woken = asyncio.Event()
        self._entries: dict[str, QueueEntry] = {}
        self._arrivals: list[QueueEntry] = []
        self._asking_about: ManagedContainer | None = None
        self._asked = Notifier()
        self._is_paused = False

    def request_of(self, container: ManagedContainer, *, with_needs: bool = True) -> Request:
        """The container as the scheduler sees it. Its needs are known once it has been checked."""
        record, resources = container.record, container.record.spec.resources
        quota = self.scheduler.accounts.quota(record.principal)
        return Request(
            id=record.id,
            principal=record.principal,
            sequence=record.sequence,
            priority=min(record.spec.priority, quota.priority),
            needs=container.backend.hooks.needs(container.workload) if with_needs else {},
            caps=Caps.of(resources.cpus, resources.memory, resources.pids),
            gpus=Fraction(record.gpu_size),
        )

    def enter(self, container: ManagedContainer) -> QueueEntry:
        """Put a container in the queue."""
        entry = self._entries[container.id] = QueueEntry(container, self.request_of(container))
        self.scheduler.queue.add(entry.request)
        self._arrivals.append(entry)
        self.wake()
        return entry

    def leave(self, container: ManagedContainer) -> None:
        """Take a container out of the queue, if it is there."""
        if self._entries.pop(container.id, None) and self.scheduler.queue.get(container.id):
            self.scheduler.queue.remove(container.id)
            self.wake()

    def place_of(self, container: ManagedContainer) -> tuple[float, ...]:
        """What sorts waiting containers into the queue's order. Those not in it come last."""
        request = self.scheduler.queue.get(container.id)
        return self.scheduler.policy.rank(request) if request else (math.inf,)

    def reason(self, container: ManagedContainer) -> str | None:
        """Why it waits, if it is in the queue."""
        request = self.scheduler.queue.get(container.id)
        return self.scheduler.reason(request) if request else None

    def adopt(self, container: ManagedContainer) -> None:
        """Count what a container that an earlier engine started holds."""
        request = self.request_of(container, with_needs=False)
        try:
            held = container.backend.hooks.held(container.workload)
        except Error as error:  # Its isolator's `admit` still keeps others off what it holds.
            container.warn(str(error))
            held = {}
        self.scheduler.hold(Grant(request=request, held=held, start=time.monotonic()))

    def holds(self, container: ManagedContainer) -> bool:
        """Whether it was admitted or adopted, and has not been released since."""
        return container.id in self.scheduler.allocator.grants

    def release(self, container: ManagedContainer) -> None:
        """Note that its isolators are giving back what it held."""
        self.scheduler.release(container.id)

    async def done_with(self, container: ManagedContainer) -> None:
        """Wait out an admission that is under way, so that what it reserves can be released."""
        await self._asked.until(lambda: self._asking_about is not container)

    def wake(self) -> None:
        """Ask for another round."""
        self._woken.set()

    def pause(self) -> None:
        """Admit nothing from now on."""
        self._is_paused = True

    def take_up_quotas(self) -> None:
        """Order the queue anew, since a quota caps its owner's priority."""
        queue = self.scheduler.queue
        for request in list(queue):
            queue.remove(request.id)
            container = self._entries[request.id].container
            request.priority = self.request_of(container, with_needs=False).priority
            queue.add(request)
        self.wake()

    async def serve(self) -> None:
        """Hold a round whenever one is asked for."""
        while True:
            await self._woken.wait()
            self._woken.clear()
            arrivals, self._arrivals = self._arrivals, []
            await self._hold_round()
            for entry in arrivals:
                if self.scheduler.queue.get(entry.request.id) is entry.request:
                    self._hold_back(entry)

    async def _hold_round(self) -> None:
        offers, answer = self.scheduler.round(time.monotonic()), None
        refused: list[QueueEntry] = []
        tell: Callable[[], None] | None = None
        while not self._is_paused:
            try:
                offer = offers.send(answer)
            except StopIteration:
                break
            finally:
                # `send` has recorded the last grant, so those who wait may be woken now.
                self._asking_about = None
                self._asked.fire()
                if tell:
                    tell()
            entry = self._entries[offer.request.id]
            self._asking_about, tell = entry.container, entry.container.changed.fire
            try:
                answer = await self._ask(entry.container, offer)
            except Error as error:
                self._fail(entry, error)
                answer = None
            if answer is None or isinstance(answer, Refusal):
                refused.append(entry)
                tell = None
        self._asking_about = None
        self._asked.fire()
        for entry in refused:
            if (reason := self.reason(entry.container)) != entry.told:
                entry.told = reason
                entry.container.changed.fire()

    async def _ask(self, container: ManagedContainer, offer: Offer) -> Answer:
        """Ask each isolator to admit the container. If one refuses, the others release.

        After a failure, the container's clean-up releases.
        """
        hooks, workload, needs = container.backend.hooks, container.workload, offer.request.needs
        names = [name for name in needs if needs[name].resources or not offer.is_what_if]
        names.sort(key=lambda name: (not needs[name].is_precondition, name != offer.refuser))
        holders: list[Isolator] = []
        answer: Answer = None
        for name in names:
            isolator = hooks.only(name)
            waiting = (await isolator.run(Isolator.admit, workload, offer.spoken_for))[name]
            if waiting:
                answer = Refusal(name, waiting)
                break
            holders += isolator.isolators
        if answer is None and not offer.is_what_if:
            return hooks.held(workload)
        await hooks.only(*(each.name for each in holders)).run(Isolator.release, workload)
        return answer

    def _hold_back(self, entry: QueueEntry) -> None:
        if self._is_paused:
            return
        if refusal := self.scheduler.accounts.refusal_to_wait(entry.request.principal):
            self._fail(entry, refusal)
        else:
            entry.must_wait = True
            entry.container.changed.fire()

    def _fail(self, entry: QueueEntry, error: Error) -> None:
        entry.failure = error
        if self.scheduler.queue.get(entry.request.id) is entry.request:
            self.scheduler.queue.remove(entry.request.id)
        entry.container.changed.fire()
