"""The spec's `health`: a command that is run inside a container to see whether it works."""

from pathlib import Path
from typing import Annotated

import msgspec

from asynccontainer.spec import fields, forms, units
from asynccontainer.spec.problems import Invalid, expected

_SHORTEST_SECONDS = 0.001


def command_of(test: tuple[str, ...]) -> tuple[str, ...] | None:
    """The command of Docker's `Test`, which begins with CMD or CMD-SHELL. Any other has none."""
    match test:
        case ("CMD", *words) if words:
            return tuple(words)
        case ("CMD-SHELL", *words) if words:
            return ("/bin/sh", "-c", *words)
    return None


def _check_command(words: tuple[str, ...]) -> tuple[str, ...]:
    if words[:1] == ("NONE",):
        raise Invalid('to turn the image\'s check off, write "health": false')
    if words[:1] in (("CMD",), ("CMD-SHELL",)):
        words = command_of(words) or ()
    if not words or not words[0]:
        raise Invalid("the program's name is empty; give a name or a path")
    return words


def _check_period(seconds: float) -> float | None:
    if 0 < seconds < _SHORTEST_SECONDS:
        raise Invalid("the least is 1 ms")
    return seconds or None


# As in Docker, zero stands for the image's value or the default.
_PERIOD = units.duration(may_be_zero=True).then(_check_period)
_RETRIES = units.integer(0, (1 << 31) - 1).then(lambda count: count or None)


class HealthCheck(msgspec.Struct, frozen=True, kw_only=True):
    """A health check. Whatever it leaves out is the image's, or else Docker's default."""

    command: Annotated[tuple[str, ...] | None, fields.COMMAND.then(_check_command)] = None
    interval: Annotated[float | None, _PERIOD] = None
    timeout: Annotated[float | None, _PERIOD] = None
    retries: Annotated[int | None, _RETRIES] = None
    start_period: Annotated[float | None, _PERIOD] = None
    start_interval: Annotated[float | None, _PERIOD] = None

    def over(self, base: "HealthCheck") -> "HealthCheck":
        """This check, with whatever it leaves out taken from `base`."""
        names = self.__struct_fields__
        return HealthCheck(**{name: getattr(self, name) or getattr(base, name) for name in names})


_CHECK = forms.record(HealthCheck, hints={"test": "command", "cmd": "command"})


def _read_health(value: object, base: Path | None) -> object:
    if value is False or value == "false":
        return False
    if isinstance(value, bool | str | list | tuple):
        raise expected('false, or an object such as {"command": "pg_isready"}', value)
    return _CHECK.read(value, base)


HEALTH = forms.Form(_read_health, {"anyOf": [{"enum": [False, "false"]}, _CHECK.schema]})
