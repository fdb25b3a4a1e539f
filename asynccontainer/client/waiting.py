"""Waiting for descriptors, without missing a signal.

Python runs a handler between two instructions. A signal that comes just before a blocking call
interrupts nothing, so its handler would wait for as long as the call does.
"""

import os
import select
import signal
from threading import get_ident

_wakeup_pipes: dict[int, int] = {}  # By thread; only the main one runs handlers.


def wake_on_signals() -> None:
    """Have signals wake `readable`. Call it in the main thread of a program with no event loop."""
    wakeup, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    _wakeup_pipes[get_ident()] = wakeup


def readable(*descriptors: int, seconds: float | None = None) -> list[int]:
    """Wait until some can be read, or have hung up. It gives none once `seconds` have passed."""
    watched, wakeup = select.poll(), _wakeup_pipes.get(get_ident())
    for each in descriptors if wakeup is None else (*descriptors, wakeup):
        watched.register(each, select.POLLIN)
    while True:
        ready = [each for each, _ in watched.poll(None if seconds is None else seconds * 1000)]
        if not ready:
            return []
        if wakeup is not None and wakeup in ready:
            os.read(wakeup, 4096)
            ready.remove(wakeup)
        if ready:
            return ready
