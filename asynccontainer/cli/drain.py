"""`gpus drain` and `gpus resume`."""

from __future__ import annotations

from types import SimpleNamespace

from asynccontainer.cli import output
from asynccontainer.cli.commands import UsageError
from asynccontainer.client.blocking import Client


def drain_or_resume(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    action = arguments.action
    names = [name for word in arguments.refs for name in word.split(",")]
    if not names:
        raise UsageError("gpus", f"say which GPUs to {action}, as in 'gpus {action} 0'")
    if arguments.watch or arguments.topology:
        raise UsageError("gpus", f"--watch and --topology do not go with {action}")
    client = Client(settings)
    client.call("drain_gpus", gpus=names, drained=action == "drain")
    if arguments.json:
        output.write_json(client.call("gpus"))
    else:
        output.write_line("\n".join(names))
