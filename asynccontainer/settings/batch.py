"""What the engine needs to know of a batch system that it runs under."""

from pathlib import Path
from typing import Protocol

from asynccontainer.errors import Error
from asynccontainer.linux.process import Identity
from asynccontainer.spec import Spec


class BatchStep(Protocol):
    """The step of a batch job that an engine is part of. Its containers end with that step."""

    @property
    def keeper(self) -> Identity | None:
        """The process that lasts as long as the step, if one can be seen."""

    def check(self, spec: Spec, *, is_over: bool) -> None:
        """Refuse a request that the step cannot run."""

    def takeover_error(self, state_dir: Path) -> Error:
        """The refusal of a state directory that has containers from outside the batch system."""
