"""Connections over Unix sockets at paths of any length."""

from __future__ import annotations

import _socket
import os
import struct

from asynccontainer.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Self

NO_SIGPIPE = _socket.MSG_NOSIGNAL

LONGEST_ADDRESS = 107
_CREDENTIALS = struct.Struct("iII")


class Connection(_socket.socket):
    """A socket without the `socket` module, which is slow to load."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def connect(path: str, *, blocking: bool = True) -> Connection | None:
    """A connection, or None if nothing listens (or, without blocking, its backlog is full)."""
    try:
        connection = Connection(_socket.AF_UNIX)
        try:
            connection.setblocking(blocking)
            _connect(connection, path)
        except BaseException:
            connection.close()
            raise
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError, BlockingIOError):
        return None
    except PermissionError:
        raise Error(
            f"no permission to use {path}; run as its owner or in its group, "
            "or give a --state-dir of your own"
        ) from None
    except OSError as error:
        raise Error(f"cannot connect to {path}: {error.strerror}") from None
    return connection


def _connect(connection: _socket.socket, path: str) -> None:
    if len(os.fsencode(path)) <= LONGEST_ADDRESS:
        connection.connect(path)
        return
    node = os.open(path, os.O_PATH)
    try:
        connection.connect(f"/proc/self/fd/{node}")
    finally:
        os.close(node)


def answers(path: str) -> bool:
    connection = connect(path)
    if connection:
        connection.close()
    return connection is not None


def peer(connection: _socket.socket) -> tuple[int, int]:
    """The pid and uid of the other end. The pid is 0 if it is outside our pid namespace."""
    raw = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


def send(connection: _socket.socket, data: memoryview, passed: socket.socket | None) -> int:
    """Send some of `data`, with a copy of `passed` attached to its first byte."""
    if passed is None:
        return connection.send(data, NO_SIGPIPE)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", passed.fileno()))
    return connection.sendmsg([data], [rights], NO_SIGPIPE)


def receive(
    connection: _socket.socket, size: int, keep: Callable[[socket.socket], None] | None
) -> bytes:
    if keep is None:
        return connection.recv(size)
    data, extras, flags, _ = connection.recvmsg(size, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC)
    if flags & _socket.MSG_CTRUNC:
        raise Error("cannot take a socket from the agent: too many open files; raise `ulimit -n`")
    for *_, rights in extras:
        import socket

        keep(socket.socket(fileno=struct.unpack("i", rights)[0]))
    return data
