"""The two programs that carry an ordinary user's traffic, and how each is told what to do."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asynccontainer.errors import Error
from asynccontainer.runtime.helpers.user_network import NAMESPACE, RUNTIME_DIRECTORIES, SOCKET
from asynccontainer.spec.network import Port

# Every container has this network to itself. The numbers are fixed in slirp4netns.
SUBNET, GATEWAY, FORWARDER, ADDRESS = "10.0.2.0/24", "10.0.2.2", "10.0.2.3", "10.0.2.100"
_INTERFACE, _MTU = "eth0", "65520"
OTHER_NETWORKS = 'or set "network" to "host" or "none"'


def find_program(ports: Sequence[Port] = ()) -> str:
    pasta, slirp4netns = shutil.which("pasta"), shutil.which("slirp4netns")
    if pasta and (port := next(filter(_troubles_old_pasta, ports), None)) and _is_old(pasta):
        if not slirp4netns:
            raise Error(
                f"this pasta is too old to publish {port.container}/udp on a higher or a picked "
                "port of the host\nGive the host's port the same number, or have root install "
                "the package slirp4netns or a passt from September 2024 or later."
            )
        pasta = None
    program = pasta or slirp4netns
    if program is None:
        raise Error(
            "without root, a bridge needs pasta or slirp4netns, and neither is installed\n"
            f"Have root install the package passt or slirp4netns, {OTHER_NETWORKS}."
        )
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise Error(
            "without root, a bridge needs /dev/net/tun, which you cannot open\n"
            f"Have root run `modprobe tun; chmod 666 /dev/net/tun`, {OTHER_NETWORKS}."
        )
    return os.path.abspath(program)


def _troubles_old_pasta(port: Port) -> bool:
    """It loses the replies to clients on loopback."""
    may_be_higher = port.container > 0 and (port.host is None or port.host > port.container)
    return port.protocol == "udp" and may_be_higher


def _is_old(pasta: str) -> bool:
    """Some builds tell no version. This option came after its UDP was rewritten."""
    return b"map-host-loopback" not in Path(pasta).read_bytes()


def instructions(program: str, folder: Path, ports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Its command line, and the ports that it is to be told of once it runs."""
    namespace = str(folder / NAMESPACE)
    if os.path.basename(program) == "pasta":
        # Its AppArmor profile lets it read a namespace's file in /run/user/UID/netns alone.
        if os.path.isdir(RUNTIME_DIRECTORIES):
            namespace = f"{RUNTIME_DIRECTORIES}/{os.geteuid()}/netns/{folder.name}"
        command = [program, *_pasta(namespace, ports)]
        return {"command": command, "namespace": namespace, "forwards": []}
    forwards = [
        {
            "proto": port["protocol"],
            "host_addr": port["address"],
            "host_port": port["host"],
            "guest_addr": ADDRESS,
            "guest_port": port["container"],
        }
        for port in ports
    ]
    command = [program, *_slirp4netns(namespace, ports)]
    return {"command": command, "namespace": namespace, "forwards": forwards}


def _pasta(namespace: str, ports: Sequence[Mapping[str, Any]]) -> list[str]:
    options = [
        *("--foreground", "--quiet", "--stderr", "--pid", "/proc/self/fd/1"),
        *("--netns", namespace, "--no-netns-quit", "--config-net", "--ipv4-only"),
        *("--ns-ifname", _INTERFACE, "--mtu", _MTU, "--address", ADDRESS, "--netmask", "24"),
        *("--gateway", GATEWAY, "--no-map-gw", "--dns-forward", FORWARDER),
        # Unless told otherwise, it forwards every port that is open on either side.
        *("--tcp-ns", "none", "--udp-ns", "none"),
    ]
    for protocol in ("tcp", "udp"):
        own = [port for port in ports if port["protocol"] == protocol]
        for text in ["{address}/{host}:{container}".format(**port) for port in own] or ["none"]:
            options += [f"--{protocol}-ports", text]
    return options


def _slirp4netns(namespace: str, ports: Sequence[Mapping[str, Any]]) -> list[str]:
    # Closing loopback would also drop replies to UDP clients there. The fence closes it anyway.
    closes_loopback = all(port["protocol"] == "tcp" for port in ports)
    # Its sandbox shows only these two folders.
    sees_resolver = os.path.realpath("/etc/resolv.conf").startswith(("/etc/", "/run/"))
    return [
        *("--configure", f"--mtu={_MTU}", "--ready-fd=1"),
        *["--disable-host-loopback"] * closes_loopback,
        *("--enable-seccomp", *["--enable-sandbox"] * sees_resolver),
        *(f"--api-socket={SOCKET}", "--netns-type=path", namespace, _INTERFACE),
    ]
