"""Which failures may pass, and how long to wait for that."""

import random
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz

from asynccontainer.images.sources.model import T, Unavailable

ATTEMPTS = 6
SILENT_ATTEMPTS = 2
LONGEST_WAIT = 60


class Transient(Unavailable):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class Silence(Transient):
    """The deadline passed without a byte."""


class Unreachable(Transient):
    """No connection was made."""


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for. It holds a number or a date."""
    try:
        if date := parsedate_tz(header):
            return max(0, mktime_tz(date) - time.time())
        return max(0, min(int(header), 10**9))
    except (ValueError, OverflowError):
        return 0


class Retries:
    """The backoff of one transfer, which counts its failures in a row."""

    def __init__(self, backoff: float, attempts: int = ATTEMPTS) -> None:
        self._backoff = backoff
        self._attempts = attempts
        self.reset()

    def reset(self) -> None:
        """Forget the failures, since the download has advanced."""
        self._failures = self._silences = 0

    def run(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it ends without a `Transient` failure, or give up."""
        while True:
            try:
                return attempt()
            except Transient as failure:
                self.pause(failure)

    def pause(self, failure: Transient) -> None:
        """Wait until the next attempt is due, or give up with Unavailable."""
        self._failures += 1
        self._silences += isinstance(failure, Silence)
        cause, newline, remedy = str(failure).partition("\n")
        if failure.wait > LONGEST_WAIT:
            raise Unavailable(f"{cause}, and asks to wait {failure.wait:.0f} s{newline}{remedy}")
        if self._failures >= self._attempts or self._silences >= SILENT_ATTEMPTS:
            count = f" (tried {self._failures} times)" if self._failures > 1 else ""
            raise Unavailable(f"{cause}{count}{newline}{remedy}")
        # The jitter keeps a fleet that failed together from returning together.
        pause = self._backoff * 2 ** (self._failures - 1) * random.uniform(0.75, 1.25)
        time.sleep(max(pause, failure.wait))
