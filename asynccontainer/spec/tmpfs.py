"""Directories of the container that live in memory."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from asynccontainer.spec import units
from asynccontainer.spec.forms import BOOLEAN, Form, list_of, plain, record
from asynccontainer.spec.paths import TARGET
from asynccontainer.spec.problems import expected

_OCTAL = "^0?[0-7]{3,4}$"
_ID = units.integer(0, (1 << 32) - 2)


def _read_mode(value: object) -> str:
    # Of a number, nobody could tell whether it was written as 700 or as 0o700.
    if not isinstance(value, str) or not re.fullmatch(_OCTAL, value):
        raise expected('octal digits in quotes, such as "1777"', value)
    return value


class Tmpfs(msgspec.Struct, frozen=True):
    """An empty directory in memory. `size` is in bytes."""

    target: Annotated[str, TARGET]
    size: Annotated[int | None, units.size(least=4 * units.KIB)] = None
    mode: Annotated[str, plain(_read_mode, type="string", pattern=_OCTAL)] = "1777"
    uid: Annotated[int, _ID] = 0
    gid: Annotated[int, _ID] = 0
    exec: Annotated[bool, BOOLEAN] = False


_OBJECT = record(Tmpfs, hints=dict.fromkeys(("dst", "destination", "path"), "target"))


def _read(value: object, base: Path | None) -> object:
    return _OBJECT.read({"target": value} if isinstance(value, str) else value, base)


TMPFS = list_of(Form(_read, {"anyOf": [TARGET.schema, _OBJECT.schema]}))
