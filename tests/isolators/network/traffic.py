"""Servers and clients, each with its socket in a namespace of the test's."""

import select
import socket
import struct
import threading
from contextlib import suppress

TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM
# Silence is the only sign of a dropped packet. An answer takes far less than this.
SILENCE = 0.25
PATIENCE = 5


class Servers:
    """Answer every message with the address that it came from."""

    def __init__(self):
        self._sockets = []
        self._threads = []

    def start(self, network, port, kind=TCP, address="0.0.0.0", answer=None):
        server = network.socket(kind)
        server.bind((address, port))

        def reply(message, sender):
            return answer(message) if answer else sender.encode()

        if kind == TCP:
            server.listen()
        self._spawn(self._accept if kind == TCP else self._datagrams, server, reply)

    def start_resolver(self, network, address, answer):
        """A name server for which every name has the IPv4 address `answer`."""

        def resolve(query):
            question = query[12 : query.index(0, 12) + 5]
            found = question.endswith(b"\0\1\0\1")
            header = query[:2] + struct.pack("!5H", 0x8180, 1, found, 0, 0)
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(answer)
            return header + question + record * found

        self.start(network, 53, UDP, address, resolve)

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()

    def _spawn(self, serve, server, *arguments):
        def until_closed():
            with suppress(OSError):
                serve(server, *arguments)

        self._sockets.append(server)
        thread = threading.Thread(target=until_closed, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, server, reply):
        while True:
            connection, (sender, _) = server.accept()
            self._spawn(self._stream, connection, reply, sender)

    def _stream(self, connection, reply, sender):
        while message := connection.recv(4096):
            connection.sendall(reply(message, sender))

    def _datagrams(self, server, reply):
        while (received := server.recvfrom(4096))[1]:
            message, sender = received
            server.sendto(reply(message, sender[0]), sender)


def dial(network, address, port, kind=TCP, *, source=None, wait=PATIENCE):
    client = network.socket(kind)
    try:
        client.settimeout(wait)
        if source:
            client.bind(source)
        client.connect((address, port))
    except OSError:
        client.close()
        raise
    return client


def talk(client):
    client.send(b"who am I?")
    return client.recv(4096).decode()


def ask(*target, **options):
    """The address under which the server sees the client."""
    with dial(*target, **options) as client:
        return talk(client)


def is_shut(*target, **options):
    try:
        ask(*target, wait=SILENCE, **options)
    except OSError:
        return True
    return False


def arrives(sender, receiver, address, port=7000, source=None):
    """Whether one datagram gets there, even if no answer could come back."""
    with receiver.socket(UDP) as server:
        server.bind(("0.0.0.0", port))
        with dial(sender, address, port, UDP, source=source and (source, 0)) as client:
            client.send(b"hello")
            return bool(select.select([server], [], [], SILENCE)[0])
