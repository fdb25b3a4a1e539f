"""`commit`, `tag`, `save` and `load`."""

import os
import sys
from contextlib import suppress
from types import SimpleNamespace

from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error, NotFoundError
from asynccontainer.images import archives
from asynccontainer.spec.images import to_remove


def commit(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `commit` command."""
    client = Client(settings)
    image = client.call(
        "commit",
        ref=arguments.ref,
        name=arguments.name,
        pause=not arguments.no_pause,
        changes=arguments.change or [],
        message=arguments.message,
        author=arguments.author,
    )
    if not arguments.no_pause:
        with suppress(NotFoundError):  # An `rm` may have waited for the commit.
            status = client.call("status", ref=arguments.ref)
            if status["state"] == "running" and status["message"]:
                output.note(f"{status['name']}: {status['message']}")
    if arguments.json:
        output.write_json(image)
    else:
        output.write_line(image["id"])


def tag(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `tag` command."""
    Client(settings).call("tag", image=to_remove(arguments.image), name=arguments.name)


def save(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `save` command."""
    is_piped = arguments.output in (None, "-")
    if is_piped and os.isatty(1):
        raise Error("an archive is not for a terminal; give -o FILE, or redirect the output")
    worker = Client(settings).call("export_images", images=list(map(to_remove, arguments.images)))
    archives.save(worker, sys.stdout.buffer if is_piped else arguments.output)


def load(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `load` command."""
    is_piped = arguments.input in (None, "-")
    if is_piped and os.isatty(0):
        raise Error("an archive does not come from a terminal; give -i FILE, or redirect the input")
    with Client(settings).call("load_images") as worker:
        images = archives.load(worker, sys.stdin.buffer if is_piped else arguments.input)
    if arguments.json:
        output.write_json(images)
        return
    for image in images:
        for name in image["names"] or [image["id"]]:
            output.write_line(output.printable(name))
