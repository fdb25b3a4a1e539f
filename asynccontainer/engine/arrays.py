"""Arrays: containers that were submitted as one, share a name, and may take turns to run."""

from contextlib import suppress

import anyio

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store.record import ArrayPlace


class ContainerArray:
    """The members of an array that have not been removed, and the places under its limit.

    A member keeps its place from when it first queues until it has ended for good.
    """

    def __init__(self, place: ArrayPlace) -> None:
        self.id, self.name, self.limit = place.id, place.name, place.limit
        self.members: dict[str, ManagedContainer] = {}
        self._places = anyio.Semaphore(place.limit, fast_acquire=True) if place.limit else None
        self._placed: set[str] = set()

    @property
    def first(self) -> ManagedContainer:
        """Its member with the lowest index."""
        return next(iter(self.members.values()))

    def take_free_place(self, member: ManagedContainer) -> bool:
        """Give a member a place if one is free, and say whether it may queue."""
        if self._places and member.id not in self._placed:
            with suppress(anyio.WouldBlock):
                self._places.acquire_nowait()
                self._placed.add(member.id)
        return not self._places or member.id in self._placed

    async def take_place(self, member: ManagedContainer) -> None:
        """Wait until a member has a place. Members get them in the order in which they ask."""
        if self._places and member.id not in self._placed:
            await self._places.acquire()
            self._placed.add(member.id)

    def leave_place(self, member: ManagedContainer) -> None:
        """Pass on the place of a member that has ended, if it had one."""
        if self._places and member.id in self._placed:
            self._placed.remove(member.id)
            self._places.release()
