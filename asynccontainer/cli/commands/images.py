"""`pull`, `images` and `rmi`."""

from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.display import output, table, views
from asynccontainer.cli.display.progress import Progress
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error, SettingsError


def pull(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `pull` command."""
    from asynccontainer.spec.images import to_pull

    name = to_pull(arguments.image)
    progress = Progress(name)

    def tell(layers: list[dict[str, Any]]) -> None:
        if not layers:
            output.note(f"waiting to pull {name}: your other pulls must finish first")
        progress.update(layers)

    image = Client(settings).pull(name, (lambda _: None) if arguments.quiet else tell)
    progress.complete()
    if arguments.json:
        output.write_json(image)
    else:
        output.write_line(output.printable(image["id"]))


def images(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `images` command."""
    stored = Client(settings).call("images")
    ids = [image["id"] for image in stored]
    if arguments.json:
        output.write_json(ids if arguments.quiet else stored)
    elif not arguments.quiet:
        views.images(stored)
    elif ids:
        output.write_line("\n".join(map(table.short_id, ids)))


def remove(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `rmi` command."""
    from asynccontainer.spec.images import to_remove

    client = Client(settings)
    freed = []
    for ref in arguments.refs:
        try:
            freed.append(client.call("remove_image", ref=to_remove(ref)))
        except SettingsError:
            raise  # It would be the same for every other image.
        except Error as error:
            output.complain(str(error))
    if arguments.json:
        output.write_json({"freed": sum(freed)})
    elif freed:
        output.note(f"freed {table.size(sum(freed))}")
    return 0 if len(freed) == len(arguments.refs) else codes.FAILED
