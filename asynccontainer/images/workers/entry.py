"""How a worker that reads or writes layers begins, and how it fails."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asynccontainer.errors import Error, HostError
from asynccontainer.images import disk
from asynccontainer.images.workers import messages
from asynccontainer.linux import namespaces
from asynccontainer.linux.attributes import die_with_parent


def enter(engine_pid: str, user_namespace: str | None) -> None:
    """Tie this process to the engine. `user_namespace` is a rootless engine's, as a descriptor."""
    if user_namespace:
        namespaces.join(int(user_namespace), ["user"])
        os.close(int(user_namespace))
    die_with_parent()
    if os.getppid() != int(engine_pid):
        sys.exit(0)
    # A thread that returns from zlib or a system call must not wait long for the interpreter.
    sys.setswitchinterval(0.0005)


@contextmanager
def fatal(store: Path, task: str = "pull") -> Iterator[None]:
    """Report a failure of the block to the engine, and end the process with all of its threads."""
    try:
        with disk.explained(store):
            yield
    except Exception as error:
        # A library's own text may quote a header, and so a secret.
        unexpected = f"the {task} failed with an unexpected {type(error).__name__}"
        # RuntimeError is what a thread that cannot be started raises.
        kind = HostError if type(error) in (MemoryError, RuntimeError) else Error
        try:
            failure = error if isinstance(error, Error) else kind(unexpected)
            messages.report(messages.Failed.of(failure))
        finally:
            os._exit(1)
