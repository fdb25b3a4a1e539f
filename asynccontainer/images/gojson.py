"""JSON as Go's `encoding/json` reads it, for the documents that Docker and its kin share.

There, a key names a field in any letter case. Of several keys for one field, the last wins,
objects are merged, and null leaves a string or a number as it was.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


class _Object(list[tuple[str, Any]]):
    """An object's keys and values in their order, with any duplicates."""


def decode(data: bytes | str, kind: type[T]) -> T:
    """The document as that type. A malformed one raises ValueError or RecursionError."""
    text = data if isinstance(data, str) else data.decode()
    document = json.loads(text, object_pairs_hook=_Object)
    try:
        return msgspec.convert(_canonical(document, _type_info(kind)), kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _fold(key: str) -> str:
    # Unlike `casefold`, Go maps each letter to a single one.
    return key.lower().replace("\N{LATIN SMALL LETTER LONG S}", "s")


def _canonical(value: Any, kind: inspect.Type, earlier: Any = None) -> Any:
    """The value with its keys spelt as `kind` spells them, laid over an `earlier` one."""
    if isinstance(value, str):
        value.encode()  # A lone surrogate could be neither stored nor passed to a program.
    for option in kind.types if isinstance(kind, inspect.UnionType) else [kind]:
        if isinstance(value, _Object) and isinstance(option, inspect.StructType | inspect.DictType):
            return _merge(value, option, earlier if isinstance(earlier, dict) else {})
        if type(value) is list and isinstance(option, inspect.ListType):
            return [_canonical(each, option.item_type) for each in value]
    if value is None and isinstance(earlier, str | int):
        return earlier
    return dict(value) if isinstance(value, _Object) else value


def _merge(
    pairs: _Object, kind: inspect.StructType | inspect.DictType, merged: dict[str, Any]
) -> dict[str, Any]:
    if isinstance(kind, inspect.DictType):
        for key, value in pairs:
            merged[_canonical(key, kind.key_type)] = _canonical(value, kind.value_type)
        return merged
    fields = {_fold(field.encode_name): field for field in kind.fields}
    for key, value in pairs:
        if field := fields.get(_fold(key)):
            name = field.encode_name
            merged[name] = _canonical(value, field.type, merged.get(name))
        elif kind.forbid_unknown_fields:
            merged[key] = None
    return merged
