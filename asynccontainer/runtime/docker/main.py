"""The entry point of both shims. Every signal is blocked."""

import socket

from asynccontainer.runtime import protocol
from asynccontainer.runtime.docker.calls import Docker
from asynccontainer.runtime.docker.exec_shim import ExecShim
from asynccontainer.runtime.docker.init_shim import InitShim
from asynccontainer.runtime.steps import Failure, step


def main(role: str, config_file: str, socket_file: str, *request_file: str) -> None:
    """Run a shim. Supervisors of earlier releases call this too, for each exec."""
    config = protocol.read_marshalled(int(config_file))
    connection = socket.socket(fileno=int(socket_file))
    docker = Docker(config["program"], config["environment"], config["name"])
    try:
        with step("run Docker's command"):
            if role == "exec":
                request = protocol.read_marshalled(int(*request_file))
                ExecShim(docker, config, request, connection).run()
            else:
                InitShim(docker, config, connection).run()
    except Failure as failure:
        protocol.send(connection, "failed", (), **failure.as_fields())
