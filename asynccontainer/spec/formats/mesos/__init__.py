"""Mesos tasks and Marathon apps, as specs."""

import logging
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from asynccontainer.spec.formats.dialects import MESOS, dialect_of
from asynccontainer.spec.formats.mesos.app import read_app
from asynccontainer.spec.formats.mesos.job import Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.formats.mesos.task import read_task
from asynccontainer.spec.forms import entries
from asynccontainer.spec.paths import VIEW, View

_MOST_LISTED = 40
_MOST_LOOKED_AT = 5000  # Looking for a misspelling is slow, and an agent does it for anyone.
_log = logging.getLogger(__name__)


class Conversion(NamedTuple):
    """A converted job file, and the warning about its fields that have no effect."""

    job: Job
    warning: str | None

    def spec(self, number: int = 1) -> dict[str, Any]:
        """An instance's spec as people write it, with absolute paths."""
        return self.job.instance(number)

    def warn(self) -> None:
        """Log the warning, if there is one."""
        # A member's file must not fill the agent's log.
        if self.warning and type(VIEW.get()) is View:
            _log.warning("%s", self.warning)


def convert(data: object, base: Path | None) -> Conversion:
    """Convert a task or an app. Raises Invalid, with the place in `data`."""
    dialect = dialect_of(data)
    root = Message(entries(data), base)
    job = read_task(root) if dialect == MESOS else read_app(root)
    ignored = list(dict.fromkeys(islice(root.leftovers(), _MOST_LOOKED_AT)))
    if len(ignored) > _MOST_LISTED:
        ignored[_MOST_LISTED:] = ["and more"]
    warning = f"these fields of the {dialect} have no effect here: {', '.join(ignored)}"
    return Conversion(job, warning if ignored else None)
