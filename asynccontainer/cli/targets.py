"""The containers that a command's operands mean, and doing one thing to each of them."""

import resource
from collections.abc import Callable, Collection
from threading import Thread
from typing import Any

from asynccontainer.cli import codes
from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client
from asynccontainer.errors import Error, NotFoundError

# Each call in progress holds a connection, here and in the agent.
_MOST_AT_ONCE = 256


def most_connections() -> int:
    """How many calls a command may have in progress."""
    return max(1, min(_MOST_AT_ONCE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4))


def has_ended(client: Client, id: str) -> bool:
    """Whether a container has gone, or its command is known to have ended."""
    try:
        return client.call("status", ref=id)["state"] in ("destroying", "terminated")
    except NotFoundError:
        return True
    except (Error, OSError):
        return False


def call_each(
    settings: dict[str, str],
    method: str,
    refs: list[str],
    *,
    at_once: bool,
    tell: Callable[[Any], object] = bool,
    **params: object,
) -> dict[str, Exception]:
    """Call a method for each container, in order unless `at_once`. Gives the failures.

    `tell` gets each result.
    """
    failures: dict[str, Exception] = {}
    rest = iter(refs)

    def work() -> None:
        client = Client(settings)
        for ref in rest:
            try:
                tell(client.call(method, ref=ref, **params))
            except (Error, OSError) as error:
                failures[ref] = error
            else:
                done.add(ref)

    done: set[str] = set()
    count = min(len(refs), most_connections() if at_once else 1)
    threads = [Thread(target=work, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if len(done | failures.keys()) < len(set(refs)):
        raise Error(f"internal error: not every {method} was carried out")
    return {ref: failures[ref] for ref in refs if ref in failures}


class Targets:
    """A command's operands, with each array's name replaced by its members' ids."""

    def __init__(self, settings: dict[str, str], operands: list[str]) -> None:
        self._settings = settings
        self.client = Client(settings)
        self.arrays: dict[str, list[str]] = self.client.call("expand", refs=operands)
        self.refs = [ref for each in operands for ref in self.arrays.get(each, [each])]
        named = set(operands)
        self._array_of = {
            id: name for name, ids in self.arrays.items() for id in ids if id not in named
        }

    def live(self) -> dict[str, dict[str, Any]]:
        """The status of each live container by id. Without an array, none is looked up."""
        listed = self.client.call("containers") if self.arrays else []
        return {status["id"]: status for status in listed}

    def keep_members(self, ids: Collection[str]) -> None:
        """Leave out the arrays' members that are not among `ids`."""
        self.refs = [ref for ref in self.refs if ref in ids or ref not in self._array_of]

    def cancel(self) -> set[str]:
        """Stop the queued ones in one step, or they would start as the others end. Gives them."""
        return set(self.client.call("cancel", refs=self.refs))

    def call(
        self,
        method: str,
        *,
        skip: Collection[str] = (),
        may_be_gone: Collection[str] = (),
        missing_ok: bool = False,
        at_once: bool = False,
        tell: Callable[[Any], object] = bool,
        **params: object,
    ) -> int:
        """Call a method for each, report the failures, and give the exit code.

        A member that has ended meanwhile is no failure, and each array reports only its first.
        """
        refs = [ref for ref in self.refs if ref not in skip]
        at_once = at_once or bool(self.arrays)
        failures = call_each(self._settings, method, refs, at_once=at_once, tell=tell, **params)
        grouped: dict[str, list[Exception]] = {}
        for ref, error in failures.items():
            is_member = ref in self._array_of
            if isinstance(error, NotFoundError) and (is_member or ref in may_be_gone):
                continue
            if isinstance(error, NotFoundError) and missing_ok and not self._is_ambiguous(ref):
                output.note(str(error))
                continue
            if is_member and method not in ("remove", "restart") and has_ended(self.client, ref):
                continue
            grouped.setdefault(self._array_of.get(ref, ref), []).append(error)
        for operand, (first, *others) in grouped.items():
            output.complain(str(first))
            if others:
                output.complain(f"{len(others) + 1} members of {operand} failed in all")
        return codes.FAILED if grouped else 0

    def _is_ambiguous(self, ref: str) -> bool:
        """Whether a reference that was not found means several containers, rather than none."""
        return any(
            ref in (each["name"], each["array"]) or (ref and each["id"].startswith(ref))
            for each in self.client.call("containers", all=True)
        )
