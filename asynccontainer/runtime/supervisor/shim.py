"""The supervisor's side of a container that another program runs.

A stand-in takes init's place, and another takes each keeper's. They speak as those do, and are
also told of signals, since the command is no child of theirs.
"""

from __future__ import annotations

import marshal
import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

from asynccontainer.linux import attributes
from asynccontainer.linux.descriptors import memfd_create
from asynccontainer.runtime import protocol
from asynccontainer.runtime.init import command
from asynccontainer.runtime.loop import Loop


def start(order: Mapping[str, Any], role: str, pipes: Mapping[int, int], *passed: int) -> int:
    """Its arguments are the role, then descriptors: a file with `order`, and those passed."""
    with open(memfd_create("order"), "wb") as file:
        marshal.dump(dict(order), file)
        file.flush()
        if pid := os.fork():
            return pid
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, command.ALL_SIGNALS)
            for number, pipe in pipes.items():
                os.dup2(pipe, number)
            kept = (file.fileno(), *passed)
            attributes.close_all_but((0, 1, 2, *kept))
            for descriptor in kept:
                os.set_inheritable(descriptor, True)
            argv = [*order["argv"], role, *map(str, kept)]
            os.execve(argv[0], argv, order["python_environment"])
        finally:
            os._exit(1)


class Ushers:
    """In place of porters."""

    def __init__(self, loop: Loop, order: Mapping[str, Any]) -> None:
        self._loop = loop
        self._order = order

    def send(self, user: str | None, line: int, request: int) -> None:
        self._loop.reap_children()
        with socket.socket(fileno=os.dup(line)) as theirs:
            pid = start({**self._order, "user": user}, "exec", {}, line, request)
            protocol.send(theirs, "forked", pid=pid)

    def dismiss(self) -> None:
        pass
