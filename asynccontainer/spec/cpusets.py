"""Sets of CPUs, written as the kernel writes them."""

import re
from collections.abc import Set

from asynccontainer.spec.forms import plain
from asynccontainer.spec.problems import expected

_SPAN = "[0-9]{1,4}(-[0-9]{1,4})?"
_LIST = f"{_SPAN}(,{_SPAN}){{0,1023}}"


def parse_list(text: str) -> set[int]:
    """The numbers in a list of the kernel's form, such as "0-3,8"."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


def show_list(numbers: Set[int]) -> str:
    """The numbers as a list of the kernel's form."""
    starts = sorted(each for each in numbers if each - 1 not in numbers)
    ends = sorted(each for each in numbers if each + 1 not in numbers)
    spans = zip(starts, ends, strict=True)
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in spans)


def _read(value: object) -> str:
    text = str(value) if isinstance(value, int | str) else ""
    if not re.fullmatch(_LIST, text) or not all(map(parse_list, text.split(","))):
        raise expected('CPUs by number, such as "0-3,8"', value)
    return show_list(parse_list(text))


CPUSET = plain(_read, type=["string", "integer"], pattern=f"^{_LIST}$")
