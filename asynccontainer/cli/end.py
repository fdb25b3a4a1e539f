"""Commands that end and remove containers."""

from __future__ import annotations

import signal
from types import SimpleNamespace

from asynccontainer.agent.client import Client
from asynccontainer.cli import codes, output
from asynccontainer.errors import Error, SettingsError

# Each holds a connection, and a process may commonly have 1024 descriptors.
_MOST_AT_ONCE = 256
_ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


def stop(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    from threading import Thread

    left = _cancel(settings, arguments.refs)
    refs = iter(left)
    done: list[bool] = []

    def work() -> None:
        client = Client(settings)
        for ref in refs:
            done.append(_try(client, "stop", ref=ref, grace=arguments.grace))

    threads = [Thread(target=work, daemon=True) for _ in left[:_MOST_AT_ONCE]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return 0 if done.count(True) == len(left) else codes.FAILED


def kill(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    ends = arguments.signal in _ENDING_SIGNALS
    refs = _cancel(settings, arguments.refs) if ends else arguments.refs
    return _each(settings, "kill", refs, signal=arguments.signal)


def remove(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    if arguments.force:
        _cancel(settings, arguments.refs)
    return _each(settings, "remove", arguments.refs, force=arguments.force)


def prune(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    from asynccontainer.cli import table

    pruned = Client(settings).call("prune", all_images=arguments.all)
    if arguments.json:
        output.write_json(pruned)
        return
    containers, images = pruned["containers"], pruned["images"]
    if containers or images:
        output.write_line("\n".join([*containers, *images]))
    what = table.counted(len(containers), "container"), table.counted(len(images), "image")
    output.note(
        f"removed {' and '.join(what)}; the image store freed {table.size(pruned['freed'])}"
    )


def _cancel(settings: dict[str, str], refs: list[str]) -> list[str]:
    """End the queued ones first, or they would start as the others end. Gives the rest."""
    cancelled = set(Client(settings).call("cancel", refs=refs))
    return [ref for ref in refs if ref not in cancelled]


def _each(settings: dict[str, str], method: str, refs: list[str], **params: object) -> int:
    client = Client(settings)
    done = [_try(client, method, ref=ref, **params) for ref in refs]
    return 0 if all(done) else codes.FAILED


def _try(client: Client, method: str, **params: object) -> bool:
    try:
        client.call(method, **params)
    except SettingsError:
        raise  # It would be the same for every other container.
    except Error as error:
        output.complain(str(error))
        return False
    return True
