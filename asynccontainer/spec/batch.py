"""The spec's `after` and `array`, which relate containers to each other."""

import re
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec

from asynccontainer.spec import fields, forms, units
from asynccontainer.spec.problems import Invalid, expected

Condition = Literal["succeeded", "failed", "ended", "started", "healthy"]
# A count, a range such as "1-30", or each member's own environment variables.
Array = int | str | tuple[dict[str, str], ...]

MOST_MEMBERS = 20_000
INDEX_VARIABLE = "ASYNCCONTAINER_ARRAY_INDEX"

_RANGE = r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*"
_ENVIRONMENTS = forms.list_of(fields.ENV)


class After(msgspec.Struct, frozen=True, kw_only=True):
    """A container or an array, by id or name, and what must have become of it."""

    container: Annotated[str, fields.NAME]
    condition: Annotated[Condition, forms.choice(*get_args(Condition))] = "succeeded"


_AFTER = forms.record(After, hints={"name": "container", "id": "container"})


def _read_after(value: object, base: Path | None) -> object:
    if isinstance(value, str) and ":" in value:
        container, _, condition = value.partition(":")
        value = {"container": container, "condition": condition}
    elif isinstance(value, str | int):
        value = {"container": value}
    return _AFTER.read(value, base)


def _read_array(value: object, base: Path | None) -> Array:
    array: Array
    if isinstance(value, list | tuple):
        array = _ENVIRONMENTS.read(value, base)
    elif isinstance(value, str) and (ends := re.fullmatch(_RANGE, value)):
        array = f"{int(ends[1])}-{int(ends[2])}"
    elif isinstance(count := units.as_number(value), int):
        array = min(count, units.MAX_INT64)
    else:
        raise expected('a count, a range such as "1-30", or a list of "env" objects', value)
    if not 0 < len(indexes_of(array)) <= MOST_MEMBERS:
        raise Invalid(f"an array has 1 to {MOST_MEMBERS} members, not {len(indexes_of(array))}")
    return array


def indexes_of(array: Array) -> range:
    """The indexes of an array's members."""
    if isinstance(array, str):
        first, last = map(int, array.split("-"))
        return range(first, last + 1)
    return range(array if isinstance(array, int) else len(array))


AFTER = forms.set_of(forms.Form(_read_after, {"anyOf": [fields.NAME.schema, _AFTER.schema]}))
_COUNT = units.integer(1, MOST_MEMBERS)
ARRAY = forms.Form(
    _read_array,
    {
        "anyOf": [
            _COUNT.schema,
            {"type": "string", "pattern": f"^{_RANGE}$"},
            _ENVIRONMENTS.schema | {"minItems": 1, "maxItems": MOST_MEMBERS},
        ]
    },
)
ARRAY_LIMIT = _COUNT
