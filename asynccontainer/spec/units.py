"""Numbers, sizes and durations, bare or in quotes."""

import math
import numbers
import re
from datetime import timedelta
from decimal import Decimal

from asynccontainer.spec.forms import Form, plain
from asynccontainer.spec.problems import Invalid, expected, show

KIB, MIB = 1 << 10, 1 << 20
MAX_INT64 = (1 << 63) - 1

# These patterns also go into the JSON Schema, which has no flags.
_DECIMAL = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_NUMBER = re.compile(rf"[-+]?{_DECIMAL}(?:[eE][-+]?[0-9]{{1,2}})?")
_SIZE = re.compile(rf"({_DECIMAL})\s*(?:([kKmMgGtTpP])[iI]?)?[bB]?")
_DURATION_PART = re.compile(rf"({_DECIMAL})\s*([a-zA-Z]+)\s*")
_DURATION = re.compile(rf"(?:{_DECIMAL}\s*[a-zA-Z]+\s*){{1,6}}")

_DAY = 86400
_MAX_DAYS = 3650
_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in (
        ("ms", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", str(_DAY)),
    )
    for name in names.split()
}


def as_number(value: object) -> int | float | None:
    """The finite number that `value` is or spells, as an int if it is whole."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        exact = Decimal(value)
        return int(exact) if exact == int(exact) else float(exact)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else float(value)
    return None


def as_size(value: object) -> int | None:
    """The bytes that `value` is or spells."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())) and match[2]:
        return int(Decimal(match[1]) * (1 << 10 * (1 + "kmgtp".index(match[2].lower()))))
    count = as_number(
        value.strip().removesuffix("B").removesuffix("b") if isinstance(value, str) else value
    )
    return count if isinstance(count, int) and count >= 0 else None


def as_seconds(value: object) -> int | float | None:
    """The seconds that `value` is or spells."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and _DURATION.fullmatch(value.strip()):
        parts = _DURATION_PART.findall(value.lower())
        if all(unit in _SECONDS for _, unit in parts):
            return float(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in parts))
    return as_number(value)


def _pattern(*alternatives: re.Pattern[str]) -> str:
    return rf"^\s*(?:{'|'.join(each.pattern for each in alternatives)})\s*$"


def integer(least: int, most: int) -> Form:
    """The form of a whole number in a range."""

    def read(value: object) -> int:
        found = as_number(value)
        if not isinstance(found, int) or not least <= found <= most:
            raise expected(f"a whole number from {least} to {most}", value)
        return found

    return plain(
        read, type=["integer", "string"], minimum=least, maximum=most, pattern=_pattern(_NUMBER)
    )


def number(least: float, most: float) -> Form:
    """The form of any number in a range."""

    def read(value: object) -> float:
        found = as_number(value)
        if found is None or not least <= found <= most:
            raise expected(f"a number from {least} to {most}", value)
        return float(found)

    return plain(
        read, type=["number", "string"], minimum=least, maximum=most, pattern=_pattern(_NUMBER)
    )


def size(least: int = 0) -> Form:
    """The form of a size of at least `least` bytes."""

    def read(value: object) -> int:
        found = as_size(value)
        if found is None:
            raise expected('whole bytes, or a size with units such as "512M" or "1.5G"', value)
        if found > MAX_INT64:
            raise expected("a size under 8192P", value)
        if found < least:
            smallest = f"{least // MIB} MiB" if least >= MIB else f"{least // KIB} KiB"
            raise Invalid(
                f"{show(value)} is under the minimum of {smallest}; "
                'a number without units is bytes, so write a size such as "512M" or "2G"'
            )
        return found

    return plain(read, type=["integer", "string"], minimum=least, pattern=_pattern(_NUMBER, _SIZE))


def duration(*, may_be_zero: bool) -> Form:
    """The form of a duration, which is read as seconds."""

    def read(value: object) -> float:
        seconds = as_seconds(value)
        if seconds is None or seconds < 0:
            raise expected('seconds, or a duration such as "90s", "10m" or "1h30m"', value)
        if seconds > _MAX_DAYS * _DAY or not (seconds or may_be_zero):
            cause = f"is over {_MAX_DAYS} days" if seconds else "leaves no time at all"
            raise Invalid(f"{show(value)} {cause}; for no limit, leave the field out")
        return float(seconds)

    bound = {"minimum" if may_be_zero else "exclusiveMinimum": 0}
    return plain(read, type=["number", "string"], pattern=_pattern(_NUMBER, _DURATION), **bound)


def show_size(size: int) -> str:
    """A number of bytes in words, such as "1.5 GiB"."""
    return f"{size / (1 << 30):.4g} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.4g} MiB"
