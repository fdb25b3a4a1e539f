"""Where both stand-ins begin. Every signal is blocked."""

import marshal
import os
import socket
from typing import Any

from asynccontainer.runtime import protocol
from asynccontainer.runtime.docker.calls import Docker
from asynccontainer.runtime.docker.exec_shim import ExecShim
from asynccontainer.runtime.docker.init_shim import InitShim
from asynccontainer.runtime.steps import Failure, step


def main(role: str, order_file: str, line_end: str, *request_file: str) -> None:
    """A supervisor of an earlier release calls this too, for each exec."""
    order, line = _load(order_file), socket.socket(fileno=int(line_end))
    docker = Docker(order["program"], order["environment"], order["name"])
    try:
        with step("run Docker's command"):
            if role == "exec":
                ExecShim(docker, order, _load(*request_file), line).run()
            else:
                InitShim(docker, order, line).run()
    except Failure as failure:
        protocol.send(line, "failed", (), **failure.as_fields())


def _load(descriptor: str) -> Any:
    return marshal.loads(os.pread(int(descriptor), os.fstat(int(descriptor)).st_size, 0))
