"""`df`."""

from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.display import output, table
from asynccontainer.client.blocking import Client
from asynccontainer.client.environment import volume_environment

_KINDS = ("images", "containers", "logs", "volumes", "total")


def df(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `df` command."""
    usage = Client(settings).call("df", environment=volume_environment(settings))
    if arguments.json:
        output.write_json(usage)
        return
    spaces = [*usage["owners"].items()]
    if len(spaces) > 1 or spaces[0][1]["total"] != usage["total"]["total"]:
        spaces.append(("(all)", usage["total"]))
    has_quotas = any(space["quota"] is not None for _, space in spaces)
    rows = [
        [owner, *(table.size(space[kind]) for kind in _KINDS), *[_quota(space)] * has_quotas]
        for owner, space in spaces
    ]
    table.show(["OWNER", *map(str.upper, _KINDS), *["QUOTA"] * has_quotas], rows)
    if partial := [owner for owner, space in usage["owners"].items() if not space["is_complete"]]:
        output.note(f"not all files of {', '.join(partial)} could be measured, so they take more")


def _quota(space: dict[str, Any]) -> str:
    if space["quota"] is None:
        return "-"
    return f"{table.size(space['quota_used'])} of {table.size(space['quota'])}"
