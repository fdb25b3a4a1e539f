"""What runs a container: our own isolators, or Docker. Mesos calls this a containerizer."""

from importlib import import_module

from asynccontainer.backends.base import Backend
from asynccontainer.isolators.catalog import HostFactory
from asynccontainer.isolators.runner import HookRunner

# By the name that a spec's `containerizer` gives. Each is imported when it is first asked for.
_CLASSES = {"native": "native:NativeBackend", "docker": "docker.backend:DockerBackend"}


class Backends:
    """An engine's backends, each made when it is first needed."""

    def __init__(self, hooks: HookRunner, make_host: HostFactory) -> None:
        self._hooks = hooks
        self._make_host = make_host
        self._made: dict[str, Backend] = {}

    def get(self, name: str) -> Backend:
        """The backend of that name."""
        if name not in self._made:
            module, _, kind = _CLASSES[name].partition(":")
            make = getattr(import_module(f"{__name__}.{module}"), kind)
            self._made[name] = make(self._hooks.serving(name), self._make_host(name))
        return self._made[name]

    def in_use(self, with_state: set[str]) -> list[Backend]:
        """The backends used so far, and those named in `with_state`, which have saved state."""
        return [self.get(name) for name in _CLASSES if name in self._made or name in with_state]
