"""The forms of the spec's names, command line, environment, restart policy and options."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from asynccontainer.spec.forms import (
    MAX_DEPTH,
    Form,
    list_of,
    mapping_of,
    plain,
    read_key,
    read_text,
)
from asynccontainer.spec.problems import Invalid, expected, show
from asynccontainer.spec.units import MAX_INT64, as_number

MAX_NAME = 128
_HOST_NAME_MAX = 64
_MAX_ID = (1 << 32) - 2  # To the kernel, the next one means "leave it unchanged".
_USER = re.compile(r"[^\s:-][^\s:]{0,255}(:[^\s:-][^\s:]{0,255})?")
_POLICY = "no|always|unless-stopped|on-failure(:[1-9][0-9]{0,8})?"


def _read_word(value: object) -> str:
    """Text, for which a whole number or a `Path` may stand."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        # Was 8.0 meant as "8" or as "8.0"? And 3.10 has already lost its last digit.
        if isinstance(value, float) or abs(value) > MAX_INT64:
            raise Invalid(f"put {show(value)} in quotes, so that it is passed on as you spell it")
        return str(int(value))
    return read_text(value)


def _read_setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else _read_word(value)


def _check_name(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME or not name.isprintable() or "/" in name or ":" in name:
        raise expected(f'1 to {MAX_NAME} printable characters without "/" or ":"', name)
    if name[0] in "-. " or name[-1] == " ":
        raise Invalid(f'{show(name)} cannot start with "-", "." or a space, or end with a space')
    return name


def _check_hostname(name: str) -> str:
    if not 0 < len(name.encode()) <= _HOST_NAME_MAX or not name.isprintable() or " " in name:
        raise expected(f"a host name of 1 to {_HOST_NAME_MAX} bytes without spaces", name)
    return name


def _read_user(value: object) -> str:
    user = _read_word(
        as_number(value) if isinstance(value, float) and value.is_integer() else value
    )
    if not user.isprintable() or not _USER.fullmatch(user):
        raise expected('"name", "uid", "name:group" or "uid:gid"', user)
    if any(part.isdecimal() and int(part) > _MAX_ID for part in user.split(":")):
        raise expected(f"ids up to {_MAX_ID}", user)
    return user


def _read_command(value: object, base: Path | None) -> object:
    if isinstance(value, str) and value.strip():
        return ("/bin/sh", "-c", read_text(value))
    if not isinstance(value, list | tuple):
        raise expected("a list of arguments, or one string for the shell", value)
    return ARGUMENTS.read(value, base)


def _check_variable_names(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if "=" in name:
            raise Invalid('a variable\'s name cannot hold "="; write {"NAME": "value"}', name)
    return env


def _read_variable_name(value: object) -> str:
    if not (name := read_text(value)) or "=" in name:
        raise expected('a variable\'s name, without "="', name)
    return name


def _read_json(value: object, depth: int = 2) -> object:
    """A copy of anything that survives a checkpoint. It lies `depth` levels down in the spec."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return _read_word(value)
    if isinstance(value, int) and abs(value) <= MAX_INT64:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if not isinstance(value, Mapping | list | tuple):
        raise expected("JSON values, with finite numbers of at most 64 bits", value)
    if depth >= MAX_DEPTH:
        raise Invalid(f"the options are nested over {MAX_DEPTH} levels deep; flatten them")
    if isinstance(value, Mapping):
        return {read_key(key): _read_json(item, depth + 1) for key, item in value.items()}
    return [_read_json(item, depth + 1) for item in value]


def _read_policy(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(_POLICY, value):
        raise expected('"no", "always", "on-failure" or "on-failure:N" with N from 1', value)
    # Docker tells the two apart only because its "always" revives what was stopped.
    return "always" if value == "unless-stopped" else str(value)


_WORD = plain(_read_word, type=["string", "integer"])

NAME = _WORD.then(_check_name)
HOSTNAME = _WORD.then(_check_hostname)
USER = plain(_read_user, **_WORD.schema)
ARGUMENT = _WORD
ARGUMENTS = list_of(_WORD)
COMMAND = Form(_read_command, {"anyOf": [{"type": "string", "minLength": 1}, ARGUMENTS.schema]})
LABELS = mapping_of(plain(_read_setting, type=["string", "integer", "boolean"]))
ENV = LABELS.then(_check_variable_names)
VARIABLE_NAME = plain(_read_variable_name, type="string", minLength=1)
ISOLATOR_OPTIONS = mapping_of(plain(_read_json))
RESTART = plain(_read_policy, type="string", pattern=f"^({_POLICY})$")


def read_name(value: object) -> str:
    """A container's name, checked as in a spec."""
    try:
        name: str = NAME.read(value, None)
    except Invalid as problem:
        raise problem.as_error() from None
    return name
