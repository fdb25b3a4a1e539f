"""Checking what plug-in isolators return and store, before any of it reaches a record."""

import marshal
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from asynccontainer.errors import Error
from asynccontainer.isolators.base import Isolator, Verdict, Waiting, Workload
from asynccontainer.isolators.catalog import BUILT_IN
from asynccontainer.runtime.plan import Plan

_RETURNS: dict[str, type] = {
    "admit": Waiting,
    "prepare": Plan,
    "watch": Verdict,
    "explain": Verdict,
    "resources": Mapping,
}
_STORED: dict[str, Any] = {"gpus": list[str], "ports": list[dict[str, Any]], "address": str | None}
_INVALID = (TypeError, ValueError, RecursionError, OverflowError, msgspec.MsgspecError)


def checked(isolator: Isolator, hook: str, answer: Any) -> Any:
    """The hook's answer in its documented type, or an error that names the isolator."""
    kind = _RETURNS.get(hook)
    if isolator.name in BUILT_IN or kind is None or (answer is None and kind is not Mapping):
        return answer
    subject = f"the {isolator.name} isolator's {hook}"
    if not isinstance(answer, kind):
        raise Error(f"{subject} must return {kind.__name__}, not {type(answer).__name__}")
    try:
        if kind is Plan:
            marshal.dumps(msgspec.to_builtins(answer, builtin_types=[bytes], enc_hook=os.fspath))
        elif isinstance(answer, Waiting):
            return replace(_as_stored(replace(answer, need=None), Waiting), need=answer.need)
        elif kind is not Mapping:
            return _as_stored(answer, kind)
    except _INVALID as error:
        raise Error(f"{subject} returned a {kind.__name__} that is not valid: {error}") from None
    return answer


def check_stored(isolator: Isolator, hook: str, workload: Workload) -> None:
    """Take out what the hook has left that no record could hold, and raise if there was any."""
    if isolator.name in BUILT_IN:
        return
    state = workload.state_of(isolator.name)
    keys = [key for key, value in state.items() if not _fits({key: value}, dict[str, Any])]
    for key in keys:
        del state[key]
    names = [name for name, kind in _STORED.items() if not _fits(getattr(workload, name), kind)]
    for name in names:
        setattr(workload, name, None if name == "address" else [])
    if places := [*(f"state[{key!r}]" for key in keys), *(f"workload.{name}" for name in names)]:
        raise Error(
            f"the {isolator.name} isolator's {hook} left a value that cannot be stored in "
            f"{', '.join(places)}"
        )


def _as_stored(value: object, kind: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


def _fits(value: object, kind: Any) -> bool:
    try:
        _as_stored(value, kind)
    except _INVALID:
        return False
    return True
