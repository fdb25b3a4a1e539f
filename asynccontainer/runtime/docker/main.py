"""The entry point of both shims. Every signal is blocked."""

import socket

from asynccontainer.runtime import protocol
from asynccontainer.runtime.docker.calls import Docker
from asynccontainer.runtime.docker.exec_shim import ExecShim
from asynccontainer.runtime.docker.init_shim import InitShim
from asynccontainer.runtime.steps import Failure, step


def main(role: str, order_file: str, line_end: str, *request_file: str) -> None:
    """Run a shim. Supervisors of earlier releases call this too, for each exec."""
    config, connection = (
        protocol.read_marshalled(int(order_file)),
        socket.socket(fileno=int(line_end)),
    )
    docker = Docker(config["program"], config["environment"], config["name"])
    try:
        with step("run Docker's command"):
            if role == "exec":
                ExecShim(
                    docker, config, protocol.read_marshalled(int(*request_file)), connection
                ).run()
            else:
                InitShim(docker, config, connection).run()
    except Failure as failure:
        protocol.send(connection, "failed", (), **failure.as_fields())
