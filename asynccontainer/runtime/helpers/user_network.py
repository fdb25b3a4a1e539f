"""The parent of an ordinary user's pasta or slirp4netns, which it ends with the container.

It reads one request, answers with one line, and then needs no engine.
"""

import errno
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from asynccontainer.linux import mounts, namespaces
from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.linux.descriptors import pidfd_open
from asynccontainer.linux.libc import syscall
from asynccontainer.linux.netns import load_firewall, netlink_records
from asynccontainer.linux.process import identify
from asynccontainer.runtime.steps import Failure

# In the container's directory, which is the working directory of both processes.
NAMESPACE, SOCKET, LOG = "uplink.net", "uplink.sock", "uplink.log"
# A namespace's file beneath this is on a tmpfs that only these two processes see.
RUNTIME_DIRECTORIES = "/run/user"
_MS_BIND = 0x1000
# pasta answers SIGTERM by exiting with 0.
_KILLED = (0, -signal.SIGKILL, -signal.SIGTERM)
# From linux/rtnetlink.h.
_IPV4_ADDRESS_GROUP, _DUMP_REQUEST = 0x10, 0x301
_NEW_ADDRESS, _GET_ADDRESSES, _LOCAL_ADDRESS = 20, 22, 2


def main(user_namespace: str, init_pidfd: str) -> None:
    """Start the program that standard input asks for, and stay until it or the container ends."""
    if not (line := sys.stdin.readline()).endswith("\n"):
        return
    request, init = json.loads(line), int(init_pidfd)
    program = None
    try:
        namespaces.join(int(user_namespace), ["user"])
        namespaces.unshare(["mount"])
        news = _follow_addresses() if request["closes_host"] else None
        _name_namespace(init, request["namespace"])
        blocked = _host_addresses() if news else set()
        _block(init, [*request["closed"], *blocked], request["name_servers"])
        program = _start(request["command"])
        _wait_until_ready(program, init)
        for forward in request["forwards"]:
            _forward(forward)
        _answer(program=identify(program.pid))
        watched = [init, pidfd_open(program.pid), *([news.fileno()] if news else [])]
        while news and select.select(watched, [], [])[0] == [news.fileno()]:
            with suppress(OSError):  # There was more news than room for it.
                news.recv(1)
            if gained := _host_addresses() - blocked:
                _block(init, gained, request["name_servers"])
                blocked |= gained
        select.select(watched[:2], [], [])
        return
    except OSError as error:
        failure = Failure(str(error), errno=error.errno, is_hosts=error.errno == errno.ESRCH)
    except Failure as error:
        failure = error
    finally:
        if program:
            program.kill()
            program.wait()
    # Only now, since the engine then looks at the ports that the program had bound.
    _answer(failure=str(failure), errno=failure.errno, is_hosts=failure.is_hosts)


def _answer(**fields: object) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def _name_namespace(init: int, path: str) -> None:
    """Give the container's network a path, since the programs may not look into init's /proc."""
    if path.startswith(f"{RUNTIME_DIRECTORIES}/") and os.path.basename(path) != NAMESPACE:
        mounts.mount_by_path("tmpfs", RUNTIME_DIRECTORIES, "mode=755")
        os.makedirs(os.path.dirname(path))
    with open(path, "w"):
        pass
    if code := _inside(init, lambda: syscall("mount", "/proc/self/ns/net", path, None, _MS_BIND)):
        raise OSError(code, os.strerror(code), path)


def _block(init: int, closed: Iterable[str], name_servers: Iterable[str]) -> None:
    """A later call adds to what is closed."""
    if code := _inside(init, lambda: load_firewall(closed, name_servers)):
        raise Failure(
            f"cannot load rules in the container's network: {os.strerror(code)}; "
            "have root run `modprobe -a nf_tables nft_ct nft_reject_ipv4`",
            errno=code,
            is_hosts=code == errno.ESRCH,
        )


def _inside(init: int, work: Callable[[], object]) -> int:
    """Do the work in the container's network, and give its errno or 0."""
    if (child := os.fork()) == 0:  # There is no way back to the host's network.
        code = 255
        try:
            namespaces.join(init, ["net"])
            work()
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        raise Failure("a helper was killed", is_hosts=True)
    return code


def _follow_addresses() -> socket.socket:
    """A socket that is readable whenever the host's IPv4 addresses have changed."""
    news = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    news.bind((0, _IPV4_ADDRESS_GROUP))
    return news


def _host_addresses() -> set[str]:
    """The host's IPv4 addresses, as netlink lists them."""
    found: set[str] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.send(struct.pack("IHH8xB7x", 24, _GET_ADDRESSES, _DUMP_REQUEST, socket.AF_INET))
        while True:
            for kind, body in netlink_records(link.recv(65536)):
                if kind != _NEW_ADDRESS:
                    return found
                found.add(socket.inet_ntoa(dict(netlink_records(body[8:], "HH"))[_LOCAL_ADDRESS]))


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    with suppress(FileNotFoundError):
        os.unlink(SOCKET)
    with open(LOG, "wb") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            preexec_fn=die_with_parent,
        )


def _wait_until_ready(program: subprocess.Popen[bytes], init: int) -> None:
    """Either program then writes a number on its standard output."""
    assert program.stdout
    output = program.stdout.fileno()
    while init not in select.select([output, init], [], [])[0]:
        if not (said := os.read(output, 4096)):
            if program.wait() in _KILLED:
                raise Failure("it was killed", is_hosts=True)
            with open(LOG, errors="replace") as log:
                lines = [line.strip() for line in log if "syslog" not in line and line.strip()]
            raise Failure("; ".join(lines[:4]) or "it ended without a word")
        if any(line.isdigit() for line in said.splitlines()):
            return
    raise Failure("the container has ended", is_hosts=True)


def _forward(forward: dict[str, Any]) -> None:
    with socket.socket(socket.AF_UNIX) as api:
        try:
            api.connect(SOCKET)
            api.sendall(json.dumps({"execute": "add_hostfwd", "arguments": forward}).encode())
            api.shutdown(socket.SHUT_WR)
            answer = api.recv(4096)
        except ConnectionError:
            answer = b""
    if not answer:
        raise Failure("it was killed", is_hosts=True)
    if b'"return"' not in answer:
        port = "{host_addr}:{host_port}/{proto}".format(**forward)
        raise Failure(f"the port {port} was taken meanwhile", is_hosts=True)
