"""Messages between engine, supervisor and init: one JSON object in a packet, with descriptors.

A later engine adopts today's supervisors, so what they say and accept only ever grows.

    supervisor to engine                     engine to supervisor
    hello    version, pid                    build   id, timeout, volatile, ... and descriptors
    parked   pid, start_ticks                start
    started                                  signal  number, group
    output                                   stop    grace, reason
    blocked  errno: why output waits, or 0   watch   offset: say `output` once the log is longer
                                             hold    held, firm, lingers, readers: output to keep
                                             exec    user, timeout, a client's socket, its request
                                             input   once, and a client's socket
"""

import _socket
import errno
import json
import select
import socket
from collections.abc import Sequence
from typing import Any

VERSION = 1
MAX_DESCRIPTORS = 253  # The kernel's limit for one packet.
_MAX_PACKET = 16384
# The last: a user's descriptors under way, on all sockets together, exceed the limit of open files.
_NO_ROOM = (errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS)

# Worked out once: each page of Python that a supervisor runs becomes its own.
_NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_DECODER = json.JSONDecoder()

Message = dict[str, Any]
# A socket without the part that is written in Python.
End = _socket.socket


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def light_pair() -> tuple[End, End]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def send(peer: End, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> bool:
    """Send without waiting. False if the peer has gone, or has long stopped reading."""
    packet = json.dumps({"kind": kind, **fields}).encode()
    rights = b"".join(number.to_bytes(4, "little") for number in descriptors)
    extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
    try:
        peer.sendmsg([packet], extras, _NO_WAIT)
    except OSError as error:
        if isinstance(error, ConnectionError) or error.errno in _NO_ROOM:
            return False
        raise
    return True


def receive(peer: End, max_descriptors: int = 0) -> Message | None:
    """The next message, with what came along under "descriptors". None once the peer has gone."""
    room = socket.CMSG_SPACE(4 * max_descriptors) if max_descriptors else 0
    try:
        packet, extras, _, _ = peer.recvmsg(_MAX_PACKET, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        # The peer left something unread. What it sent before that is still to be had.
        return receive(peer, max_descriptors)
    try:
        message = _DECODER.raw_decode(packet.decode())[0]
    except (ValueError, RecursionError):
        return None
    if not isinstance(message, dict) or "kind" not in message:
        return None
    message["descriptors"] = [
        number for *_, data in extras for number in memoryview(data).cast("i")
    ]
    return message


def receive_bytes(peer: End, most: int) -> bytes:
    try:
        return peer.recv(most)
    except ConnectionResetError:  # As in `receive`.
        return peer.recv(most)


def has_hung_up(peer: End) -> bool:
    watched = select.poll()
    watched.register(peer, select.POLLHUP)
    return bool(watched.poll(0))
