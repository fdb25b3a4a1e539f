"""Reading an everyday command line without argparse, which is slow to load and to set up.

Help, mistakes and rarer forms are left to argparse, so this never has to explain anything.
"""

from __future__ import annotations

from asynccontainer.cli.args.model import Argument, Command
from asynccontainer.settings import sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SETTINGS = [Argument(sources.flag(name)) for name, _metavar, _help in sources.OPTIONS]


def read(command: Command, words: list[str]) -> dict[str, Any] | None:
    """The values that argparse would find, or None if in any doubt."""
    flags = [each for each in (*command.arguments, *_SETTINGS) if each.is_flag]
    by_name = {name: each for each in flags for name in each.names}
    values = {each.key: each.default for each in flags}
    operands: list[str] = []
    rest = words[::-1]
    while rest:
        word = rest.pop()
        if word == "--" and not operands and rest and "--" not in rest:
            operands, rest = rest[::-1], []
        elif not word.startswith("-"):
            operands.append(word)
        elif not _take_flag(by_name, word, rest, values):
            return None
    for each in command.operands:
        form = each.options.get("nargs")
        if form is None and operands and _is_plain(each, operands[0]):
            values[each.key] = operands.pop(0)
        elif form == "*" or (form == "+" and operands) or (form == "..." and not operands):
            values[each.key], operands = operands, []
        elif form == "?" and not operands:
            values[each.key] = each.default
        else:
            return None
    return None if operands else values


def _take_flag(
    by_name: dict[str, Argument], word: str, rest: list[str], values: dict[str, Any]
) -> bool:
    name, equals, value = word.partition("=")
    flag = by_name.get(name)
    if flag is None:
        return False
    if not flag.takes_value:
        values[flag.key] = True
        return not equals
    if not equals:
        if not rest or rest[-1].startswith("-"):
            return False
        value = rest.pop()
    is_list = flag.options.get("action") == "append"
    values[flag.key] = [*values[flag.key], value] if is_list else value
    return value not in ("", "--") and _is_plain(flag, value)


def _is_plain(argument: Argument, value: object) -> bool:
    return "type" not in argument.options and value in argument.options.get("choices", [value])
