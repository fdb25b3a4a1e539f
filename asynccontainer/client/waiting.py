"""Waiting for descriptors, without missing a signal.

Python runs a handler between two instructions. A signal that comes just before a blocking call
interrupts nothing, so its handler would wait for as long as the call does.
"""

import os
import select
import signal
from threading import get_ident

_alarms: dict[int, int] = {}  # By thread; only the main one runs handlers.


def wake_on_signals() -> None:
    """For the main thread of a program that has no event loop."""
    alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    _alarms[get_ident()] = alarm


def readable(*descriptors: int, seconds: float | None = None) -> list[int]:
    """Wait until some can be read, or have hung up. It gives none once `seconds` have passed."""
    watched, alarm = select.poll(), _alarms.get(get_ident())
    for each in descriptors if alarm is None else (*descriptors, alarm):
        watched.register(each, select.POLLIN)
    while True:
        ready = [each for each, _ in watched.poll(None if seconds is None else seconds * 1000)]
        if not ready:
            return []
        if alarm is not None and alarm in ready:
            os.read(alarm, 4096)
            ready.remove(alarm)
        if ready:
            return ready
