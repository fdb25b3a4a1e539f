"""`stop`, `kill`, `rm` and `prune`."""

from __future__ import annotations

import os
import signal
import sys
from threading import Thread
from types import SimpleNamespace

from asynccontainer.cli import codes
from asynccontainer.cli.args.catalog import UsageError
from asynccontainer.cli.display import output, table
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error, NotFoundError, SettingsError

# Each stop in progress holds a connection, and a process may commonly have 1024 descriptors.
_MOST_AT_ONCE = 256
_ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


def stop(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `stop` command."""
    left = _cancel(settings, arguments.refs)
    refs = iter(left)
    done: list[bool] = []

    def work() -> None:
        client = Client(settings)
        for ref in refs:
            done.append(_attempt(client, "stop", ref=ref, grace=arguments.grace))

    threads = [Thread(target=work, daemon=True) for _ in left[:_MOST_AT_ONCE]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return 0 if done.count(True) == len(left) else codes.FAILED


def kill(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `kill` command."""
    ends = arguments.signal in _ENDING_SIGNALS
    refs = _cancel(settings, arguments.refs) if ends else arguments.refs
    client = Client(settings)
    done = [_attempt(client, "kill", ref=ref, signal=arguments.signal) for ref in refs]
    return 0 if all(done) else codes.FAILED


def remove(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `rm` command."""
    refs, force, client = arguments.refs, arguments.force, Client(settings)
    left = set(_cancel(settings, refs) if force else refs)
    # A cancelled container that was launched with --rm removes itself.
    done = [
        _attempt(client, "remove", may_be_gone=ref not in left, ref=ref, force=force)
        for ref in refs
    ]
    return 0 if all(done) else codes.FAILED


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


def _cancel(settings: dict[str, str], refs: list[str]) -> list[str]:
    """Cancel the queued containers, or they would start as the others end. Gives the rest."""
    cancelled = set(Client(settings).call("cancel", refs=refs))
    return [ref for ref in refs if ref not in cancelled]


def _attempt(client: Client, method: str, *, may_be_gone: bool = False, **params: object) -> bool:
    try:
        client.call(method, **params)
    except SettingsError:
        raise  # It would be the same for every other container.
    except Error as error:
        if may_be_gone and isinstance(error, NotFoundError):
            return True
        output.complain(str(error))
        return False
    return True
