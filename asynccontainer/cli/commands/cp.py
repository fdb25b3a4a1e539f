"""`cp`: files and directories between the host and a container."""

from types import SimpleNamespace

from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error
from asynccontainer.runtime.copy import client


def copy(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `cp` command."""
    (from_ref, source), (to_ref, target) = _split(arguments.source), _split(arguments.target)
    if bool(from_ref) == bool(to_ref):
        raise Error(
            "exactly one of SOURCE and TARGET must be in a container, as ID:PATH\n"
            "Begin a host's path that has a colon with ./ or /."
        )
    move = client.copy_out if from_ref else client.copy_in
    with Client(settings).call("files", ref=from_ref or to_ref) as worker:
        skipped = move(worker, source, target, arguments.follow_link)
    if skipped:
        output.note(f"FIFOs, sockets and devices are not copied; left out: {skipped}")


def _split(text: str) -> tuple[str, str]:
    if text == "-":
        raise Error("cp does not support tar streams; give a path, or ./- for a file of that name")
    ref, colon, path = text.partition(":")
    if not colon or not ref or "/" in ref or ref.startswith("."):
        ref, path = "", text
    if not path:
        raise Error(f"{text!r} has no path; give one, as in ID:/tmp/results")
    return ref, path
