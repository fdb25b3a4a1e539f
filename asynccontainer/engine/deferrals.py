"""Accepted work waits: telling the host's faults from a request's own, and pacing the retries."""

import asyncio
import errno
from collections import defaultdict
from dataclasses import dataclass

import anyio

from asynccontainer.errors import PASSING_ERRNOS, Error, HostError
from asynccontainer.runtime.exitfile import ExitRecord
from asynccontainer.spec import Spec

_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 30
# Added for each container that already waits for the same thing. It keeps their order, and keeps
# thousands of them from swamping the engine.
_SPACING_SECONDS = 0.1


@dataclass
class Deferral:
    """Why the host could not launch a container. It lasts until the command starts."""

    cause: str
    back_off: float = 0

    @property
    def message(self) -> str:
        """What the container's status says meanwhile."""
        return f"waiting for the host: {self.cause}"


class Deferrals:
    """The containers that wait out a back-off, grouped by cause."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[asyncio.Event, None]] = defaultdict(dict)

    async def back_off(self, deferral: Deferral) -> None:
        """Wait until the launch is worth another attempt."""
        deferral.back_off = min(max(2 * deferral.back_off, _FIRST_SECONDS), _LONGEST_SECONDS)
        cause, woken = deferral.cause, asyncio.Event()
        group = self._waiting[cause]
        seconds = deferral.back_off + _SPACING_SECONDS * len(group)
        group[woken] = None
        try:
            with anyio.move_on_after(seconds):
                await woken.wait()
        finally:
            del group[woken]
            if not group:
                del self._waiting[cause]

    def passed(self, deferral: Deferral) -> None:
        """One container has got past this cause, so the others may too."""
        for woken in self._waiting.get(deferral.cause, ()):
            woken.set()

    def hasten(self) -> None:
        """Something was freed, so the first in each group need not sit out its back-off."""
        for group in self._waiting.values():
            next(iter(group)).set()


def error_of(exit: ExitRecord, spec: Spec) -> Error:
    """The error for an exit record that has a `failure`: a `HostError` if the host is at fault."""
    number, caps = exit.get("errno"), spec.resources
    # Under the spec's own limit, the same error would come back at every attempt.
    limited_by_spec = {
        errno.EAGAIN: caps.pids or "nproc" in spec.rlimits,
        errno.ENOMEM: caps.memory or {"as", "data", "stack"} & spec.rlimits.keys(),
        errno.EMFILE: {"nofile", "ofile"} & spec.rlimits.keys(),
    }
    is_shortage = number in PASSING_ERRNOS and not limited_by_spec.get(number or 0)
    return (HostError if is_shortage or exit.get("is_hosts") else Error)(exit["failure"])
