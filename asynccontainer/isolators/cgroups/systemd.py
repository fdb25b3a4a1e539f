"""Asking a systemd manager over D-Bus. Every call blocks."""

import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jeepney import DBusAddress, DBusErrorResponse, MatchRule, message_bus, new_method_call
from jeepney.io.blocking import DBusConnection, prep_socket
from jeepney.wrappers import unwrap_msg

from asynccontainer.errors import Error

_NAME, _PATH = "org.freedesktop.systemd1", "/org/freedesktop/systemd1"
_MANAGER = DBusAddress(_PATH, _NAME, f"{_NAME}.Manager")
_PAUSE = 0.02


@contextmanager
def connect(bus: str, deadline: float) -> Iterator["SystemdManager"]:
    """Connect to the manager on that bus. Any failure becomes an `Error`."""
    try:
        with prep_socket(bus, timeout=max(deadline - time.monotonic(), _PAUSE)) as bus_socket:
            peer = bus_socket.getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i")
            )
            if struct.unpack("3i", peer)[0] == 0:  # Our pids would name other processes there.
                raise Error(f"{bus} leads out of this pid namespace")
            with DBusConnection(bus_socket) as connection:
                yield SystemdManager(connection, deadline)
    except TimeoutError:
        raise Error(f"systemd does not answer at {bus}") from None
    except (OSError, ValueError, DBusErrorResponse) as error:
        raise Error(f"{bus}: {error}") from None


class SystemdManager:
    """A connection to the system's or a user's systemd, with a deadline for all calls."""

    def __init__(self, connection: Any, deadline: float) -> None:
        self._connection = connection
        self._deadline = deadline

    def get(self, unit: str, *names: str) -> list[Any]:
        """Properties of a service or a scope."""
        (path,) = self._call("GetUnit", "s", unit)
        return [self._property(path, unit.rpartition(".")[2].title(), name) for name in names]

    def default_tasks_max(self) -> int:
        """The TasksMax of units that state none."""
        return int(self._property(_PATH, "Manager", "DefaultTasksMax"))

    def open_scope(self, name: str, pid: int, properties: Sequence[object]) -> None:
        """Start the scope with that process in it, unless it runs already."""
        properties = [*properties, ("PIDs", ("au", [pid]))]
        while True:
            try:
                return self._job("StartTransientUnit", "ssa(sv)a(sa(sv))", name, properties, [])
            except DBusErrorResponse as error:
                if error.name != f"{_NAME}.UnitExists":
                    raise
            try:
                if self._call("GetUnitProcesses", "s", name)[0]:
                    return None
                # An empty scope is about to stop, and would kill a process that joined it.
                self._job("StopUnit", "ss", name)
            except DBusErrorResponse as error:
                if error.name != f"{_NAME}.NoSuchUnit":
                    raise
            time.sleep(_PAUSE)

    def attach(self, unit: str, subgroup: str, pid: int) -> None:
        """Move a process into the unit. A user cannot, since a login's cgroup is root's."""
        self._call("AttachProcessesToUnit", "ssau", unit, subgroup, [pid])

    def _job(self, method: str, signature: str, unit: str, *arguments: object) -> None:
        rule = MatchRule(type="signal", interface=_MANAGER.interface, member="JobRemoved")
        rule.add_arg_condition(2, unit)
        with self._connection.filter(rule, bufsize=64) as ended:
            self._send(message_bus.AddMatch(rule))
            (ours,) = self._call(method, signature, unit, "replace", *arguments)
            job = result = None
            while job != ours:
                signal = self._connection.recv_until_filtered(ended, timeout=self._seconds_left())
                _, job, _, result = signal.body
        if result != "done":
            raise Error(f"systemd's job for {unit} ended as {result!r}")

    def _property(self, path: str, kind: str, name: str) -> Any:
        address = DBusAddress(path, _NAME, "org.freedesktop.DBus.Properties")
        return self._send(new_method_call(address, "Get", "ss", (f"{_NAME}.{kind}", name)))[0][1]

    def _call(self, method: str, signature: str, *arguments: object) -> Any:
        return self._send(new_method_call(_MANAGER, method, signature, arguments))

    def _send(self, message: object) -> Any:
        return unwrap_msg(
            self._connection.send_and_get_reply(message, timeout=self._seconds_left())
        )

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds
