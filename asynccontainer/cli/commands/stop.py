"""`stop`, `kill`, `rm` and `prune`."""

from __future__ import annotations

import os
import signal
import sys
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output, table
from asynccontainer.cli.targets import Targets
from asynccontainer.client.blocking import Client

_ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


def stop(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `stop` command."""
    targets = Targets(settings, arguments.refs)
    cancelled = targets.cancel()
    targets.keep_members(targets.live())
    return targets.call("stop", skip=cancelled, at_once=True, grace=arguments.grace)


def kill(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `kill` command."""
    targets, ends = Targets(settings, arguments.refs), arguments.signal in _ENDING_SIGNALS
    cancelled = targets.cancel() if ends else ()
    live = targets.live()
    targets.keep_members({id for id in live if ends or live[id]["state"] == "running"})
    return targets.call("kill", skip=cancelled, signal=arguments.signal)


def remove(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `rm` command."""
    volumes: dict[str, Any] = {"volumes": True} if arguments.volumes else {}
    if not arguments.refs:
        if arguments.force:  # As in `rm -f $(ps -q)` with nothing to remove.
            return 0
        raise UsageError("rm", "the following arguments are required: ID")
    targets = Targets(settings, arguments.refs)
    if arguments.force:
        # A cancelled container that was launched with --rm removes itself.
        return targets.call(
            "remove", may_be_gone=targets.cancel(), missing_ok=True, force=True, **volumes
        )
    live, kept = targets.live(), set[str]()
    for name, ids in targets.arrays.items():
        if count := sum(id in live for id in ids):
            kept.update(ids)
            members = table.counted(count, "live member")
            output.complain(f"{name} has {members}; stop it first, or remove it with -f")
    return targets.call("remove", skip=kept, **volumes) or (codes.FAILED if kept else 0)


def prune(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `prune` command."""
    client = Client(settings)
    options = {
        "all_images": arguments.all,
        "all_users": arguments.all_users,
        "older_than": _age(arguments.older_than),
    }
    if arguments.all_users and not (arguments.force or arguments.dry_run) and os.isatty(0):
        what = _counted(client.call("prune", dry_run=True, **options))
        output.write(output.STDERR, f"Remove {what} of all users? [y/N] ".encode())
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return codes.FAILED
    pruned = client.call("prune", dry_run=arguments.dry_run, **options)
    if arguments.all and not (arguments.dry_run or arguments.older_than):
        from asynccontainer.images import buildah  # anyio is slow to load.

        if buildah.clear_cache(buildah.cache_directory(settings)):
            output.note("removed your builds' cache")
    if arguments.json:
        output.write_json(pruned)
        return 0
    if ids := [*pruned["containers"], *pruned["images"]]:
        output.write_line("\n".join(ids))
    removed, freed = ("would remove", "would free") if arguments.dry_run else ("removed", "freed")
    output.note(
        f"{removed} {_counted(pruned)}; the image store {freed} {table.size(pruned['freed'])}"
    )
    return 0


def _age(text: str | None) -> float | None:
    from asynccontainer.spec.units import as_seconds

    seconds = None if text is None else as_seconds(text)
    if text is not None and (seconds is None or not 0 <= seconds <= 1e18):
        raise UsageError("prune", f"--older-than takes a duration such as 7d, not {text[:80]!r}")
    return seconds


def _counted(pruned: dict[str, list[str]]) -> str:
    containers, images = len(pruned["containers"]), len(pruned["images"])
    return f"{table.counted(containers, 'container')} and {table.counted(images, 'image')}"
