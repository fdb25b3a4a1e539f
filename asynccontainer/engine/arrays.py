"""Arrays: containers that were submitted as one, share a name, and may take turns to run."""

import math
from collections import OrderedDict

from asynccontainer.engine.container import ManagedContainer
from asynccontainer.engine.store.record import ArrayPlace, Record, Setbacks
from asynccontainer.status import Reason


def setbacks_of(record: Record) -> Setbacks:
    """The setbacks of one container that has ended."""
    outcome = record.outcome
    if not outcome or (outcome.reason is Reason.EXITED and not outcome.exit_code):
        return Setbacks()
    how = f"exit code {outcome.exit_code}" if outcome.reason is Reason.EXITED else None
    text = f"{record.name} ended with {how or f'the reason {outcome.reason}'}"
    return Setbacks(
        no_success=text,
        no_start=None if outcome.ran or record.previous_start else text,
        # One that was cancelled had no chance to fail, so what follows is cancelled too.
        has_failed=outcome.reason is not Reason.CANCELLED,
    )


class ContainerArray:
    """The members of an array that have not been removed, and the places under its limit.

    The places always belong to the first members that have not ended for good, so a new engine
    gives them to the same ones.
    """

    def __init__(self, place: ArrayPlace) -> None:
        self.id, self.name, self.limit = place.id, place.name, place.limit
        self.members: dict[str, ManagedContainer] = {}
        # Those of the members that have been removed.
        self.setbacks = Setbacks()
        self._placed: set[str] = set()
        self._unplaced: OrderedDict[str, ManagedContainer] = OrderedDict()

    @property
    def first(self) -> ManagedContainer:
        """Its member with the lowest index."""
        return next(iter(self.members.values()))

    def add(self, member: ManagedContainer) -> None:
        """Enter its next member."""
        self.members[member.id] = member
        self.setbacks |= member.record.setbacks
        if not member.has_ended:
            self._unplaced[member.id] = member
            self._give_places()

    def has_place(self, member: ManagedContainer) -> bool:
        """Whether a member may queue."""
        return member.id in self._placed

    def leave_place(self, member: ManagedContainer) -> None:
        """Pass on the place of a member that has ended, if it had one."""
        self._placed.discard(member.id)
        self._unplaced.pop(member.id, None)
        self._give_places()

    def remember(self, member: ManagedContainer) -> None:
        """Have another's record keep the setbacks, by the commit that removes this member."""
        self.setbacks |= setbacks_of(member.record)
        for heir in reversed(self.members.values()):
            if heir is not member and heir.is_stored and not heir.record.removed:
                if heir.record.setbacks != self.setbacks:
                    heir.record.setbacks = self.setbacks
                    heir.save_soon()
                return

    def _give_places(self) -> None:
        while self._unplaced and len(self._placed) < (self.limit or math.inf):
            id, member = self._unplaced.popitem(last=False)
            self._placed.add(id)
            member.changed.fire()
