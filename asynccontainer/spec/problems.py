"""How a bad value is described: its place, its cause, and what was probably meant."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from asynccontainer.errors import GpuShareError, SpecError

Place = tuple[str | int, ...]

_LONGEST_SHOWN = 200


class Invalid(Exception):
    """A bad value. Its place grows as the exception passes out through lists and objects."""

    _error: type[SpecError] = SpecError

    def __init__(self, cause: str, *place: str | int) -> None:
        super().__init__(cause)
        self.cause = cause
        self.place: Place = place

    def __str__(self) -> str:
        steps = (
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{show(step)}]"
            for step in self.place
        )
        place = "".join(steps).removeprefix(".")
        if len(place) > _LONGEST_SHOWN:
            place = place[:_LONGEST_SHOWN] + "..."
        return f"{place}: {self.cause}" if place else self.cause

    def as_error(self, prefix: str = "") -> SpecError:
        """The error that callers see."""
        return self._error(f"{prefix}{self}")


class InvalidShare(Invalid):
    """A bad share of a GPU."""

    _error = GpuShareError


def expected(what: str, value: object) -> Invalid:
    """The error for a value that is not `what` it should be."""
    if isinstance(value, str) and "://" in value:
        value = _without_secrets(value)
    return Invalid(f"expected {what}, not {show(value)}")


def _without_secrets(address: str) -> str:
    """An address without its credentials and its query, which may hold a signature."""
    scheme, _, rest = address.partition("://")
    rest, mark, _ = rest.partition("?")
    host, slash, path = rest.partition("/")
    _, at, host = host.rpartition("@")
    return f"{scheme}://{at and '...@'}{host}{slash}{path}{mark and '?...'}"


def show(value: object) -> str:
    """A value as it would be typed, short, on one line and safe for a terminal."""
    if isinstance(value, str):
        if len(value) > _LONGEST_SHOWN:
            value = value[:_LONGEST_SHOWN] + "..."
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number so large"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    return f"a value of type {type(value).__name__}"


def advice(word: str, known: Iterable[str]) -> str:
    """The nearest of the known words, or else all of them."""
    by_lower_case = {name.lower(): name for name in known}
    if near := get_close_matches(word[:_LONGEST_SHOWN].lower(), by_lower_case, n=1):
        return f"did you mean {show(by_lower_case[near[0]])}?"
    return f"use one of {', '.join(by_lower_case.values())}"
