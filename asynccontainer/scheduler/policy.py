"""The queue's policy: by priority, then the user who holds and has used the least, then arrival.

Users' places change with every grant, so a large request might never stay first for long enough.
One that has been passed often is overdue, and stays ahead of its equals until it is admitted.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from asynccontainer.scheduler.accounting import Account, Accounts

if TYPE_CHECKING:
    from asynccontainer.engine.admission import Ticket

MOST_PASSES = 8


class FairShare:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    def rank(self, ticket: "Ticket") -> tuple[float, ...]:
        """The lowest goes first. Among one user's tickets it must agree with their own order."""
        if ticket.is_overdue:
            return -ticket.priority, 0, ticket.sequence
        account = ticket.line.account
        recent = self._accounts.recent(account.uid)
        return -ticket.priority, 1, float(account.gpus), recent, len(account.held), ticket.sequence

    def note_grant(self, granted: "Ticket", heads: Iterable["Ticket"]) -> None:
        """Count a pass for each user's first request that wanted the same, and had come earlier."""
        taken = _taken_by(granted)
        passed: dict[Account, Ticket] = {}
        for ticket in heads:
            if ticket.priority != granted.priority or ticket.sequence > granted.sequence:
                continue
            account = ticket.line.account
            if account is granted.line.account:
                sizes = (ticket.workload, ticket.gpus), (granted.workload, granted.gpus)
                if ticket.is_over_quota and self._accounts.compete(*sizes):
                    ticket.passes_by_owner += 1
            elif not taken.isdisjoint(ticket.claims):
                passed[account] = min(ticket, passed.get(account, ticket))
        for ticket in passed.values():
            ticket.passes += 1
            ticket.is_overdue = ticket.passes >= MOST_PASSES

    def saves_up(self, ticket: "Ticket") -> bool:
        """Whether its owner's later requests must now leave it room in their quota."""
        is_due = ticket.is_over_quota and ticket.passes_by_owner >= MOST_PASSES
        return is_due and self._accounts.could_fit(ticket.workload, ticket.gpus)


def _taken_by(ticket: "Ticket") -> set[str]:
    """Named as in `Waiting.resources`."""
    workload = ticket.workload
    stated = {name for name in ("cpus", "memory") if getattr(workload.spec.resources, name)}
    return ticket.claims | stated | {f"gpu:{uuid}" for uuid in workload.gpus}
