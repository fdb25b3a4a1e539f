"""Points in time, as flags give them."""

import time
from datetime import datetime

from asynccontainer.cli.args.catalog import UsageError


def parse_time(text: str, command: str, flag: str) -> float:
    """Unix time from a duration ago, a number or a date. As in Docker, a bare date is local."""
    from asynccontainer.spec.units import as_seconds

    try:
        if text.replace(".", "", 1).isdecimal():
            return min(float(text), 1e18)
        if (ago := as_seconds(text)) is not None:
            return max(time.time() - ago, 0)
        return max(datetime.fromisoformat(text).timestamp(), 0)
    except (ValueError, OverflowError):
        raise UsageError(
            command, f"{flag} takes a duration such as 10m, or a time, not {text[:80]!r}"
        ) from None
