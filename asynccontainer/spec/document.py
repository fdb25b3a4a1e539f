"""From a file as people save it to JSON values, with the line and column of every fault."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from asynccontainer.errors import SpecError
from asynccontainer.spec.forms import MAX_DEPTH
from asynccontainer.spec.problems import Invalid, Place, show

MAX_BYTES = 1 << 20

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{},:]', re.DOTALL)

# What stands where the JSON parser stopped, and what to say about it.
_MISTAKES = (
    (r"//|/\*|#", "JSON has no comments; remove this one"),
    ("['\u2018\u2019\u201c\u201d\u201e]", 'JSON needs straight double quotes (") here'),
    ("```", "this is a Markdown fence, not JSON; remove the lines with ```"),
    (r"(?:True|False|None)\b", "JSON spells these true, false and null"),
    (r"\Z", "the text ends too early; a closing bracket or the rest of the file is missing"),
)
# Plainer words for the JSON parser's messages, by how those begin. It reports a cause only as text,
# so `_syntax_fault` picks the wording from that; an unknown message is passed on as it is.
_MESSAGES = {
    "Invalid control character": "a string cannot hold a line break or tab; close it, or use \\n",
    "Invalid \\": "a backslash in a string must be doubled",
    "Unterminated string": "this string has no closing quote",
    "Extra data": "more text follows the spec; a file holds one JSON object",
    "Expecting ','": "a comma or a closing bracket is missing before this",
    "Expecting ':'": "a colon is missing before this",
    "Expecting property name": "expected a key in double quotes",
    "Expecting value": "expected a JSON value; text needs double quotes",
}


def read_file(path: str) -> bytes:
    """The file's bytes, up to one more than a spec may have."""
    try:
        # Opening a pipe may wait for ever, and opening a device may act on it.
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise SpecError(f"{show(path)} is {kind}; give the path of a JSON file")
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise SpecError(f"the spec {show(path)} does not exist; check the path") from None
    except OSError as error:
        raise SpecError(f"cannot read the spec {show(path)}: {error.strerror}") from None
    except ValueError:
        raise SpecError(f"{show(path)} is not a valid path") from None


class _Unparsed(json.JSONDecoder):
    """Gives the text that `json.loads` makes of bytes, since messages point into it."""

    def decode(self, s: str, *_: object) -> str:
        return s.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class Document:
    """The text of a spec. `origin` names it in messages."""

    def __init__(self, raw: bytes, origin: str) -> None:
        self._origin = origin if origin.isprintable() else show(origin)
        if len(raw) > MAX_BYTES:
            raise SpecError(f"{self._origin}: a spec is at most 1 MiB; put data in a volume")
        try:
            self._text: str = json.loads(raw, cls=_Unparsed)
        except UnicodeDecodeError as error:
            self._text = error.object[: error.start].decode(error.encoding, "replace")
            raise self._fault(len(self._text), "not UTF-8 or UTF-16; save it as UTF-8") from None

    def decode(self) -> object:
        """The JSON value. Raises SpecError for bad syntax, a repeated key or deep nesting."""
        if not self._text.strip():
            raise SpecError(f'{self._origin}: the spec is empty; try {{"command": "echo hello"}}')
        data = None
        try:
            # The scan below says where the nesting became too deep.
            with suppress(RecursionError):
                data = json.loads(self._text, parse_int=_parse_int)
        except json.JSONDecodeError as error:
            raise self._syntax_fault(error) from None
        seen = set()
        for place, offset in self._keys():
            if place in seen:
                raise self._fault(offset, Invalid("this key is repeated; keep one", *place))
            seen.add(place)
        return data

    def locate(self, problem: Invalid) -> SpecError:
        """The error for a bad value, at the innermost key that leads to it."""
        offsets = [at for place, at in self._keys() if place == problem.place[: len(place)]]
        if not offsets:
            return problem.as_error(f"{self._origin}: ")
        return self._fault(offsets[-1], problem)

    def _keys(self) -> Iterator[tuple[Place, int]]:
        """The place and offset of each key, which the JSON parser does not tell."""
        place: list[str | int] = []
        previous = None
        for token in _TOKEN.finditer(self._text):
            match token[0]:
                case "{" | "[":
                    if len(place) == MAX_DEPTH:
                        cause = f"nested over {MAX_DEPTH} levels deep; flatten it"
                        raise self._fault(token.start(), cause)
                    place.append(0)
                case "}" | "]":
                    place.pop()
                case "," if isinstance(place[-1], int):
                    place[-1] += 1
                case ":" if previous:
                    place[-1] = json.loads(previous[0])
                    yield tuple(place), previous.start()
            previous = token

    def _syntax_fault(self, error: json.JSONDecodeError) -> SpecError:
        rest, before = self._text[error.pos :], self._text[: error.pos].rstrip()
        # Python 3.13 points at a trailing comma; earlier versions point past it.
        if re.match(r",\s*[]}]", rest) or (rest.startswith(("]", "}")) and before.endswith(",")):
            offset = error.pos if rest.startswith(",") else len(before) - 1
            return self._fault(offset, "JSON allows no trailing comma; remove it")
        causes = [cause for pattern, cause in _MISTAKES if re.match(pattern, rest)]
        if not rest[:1].isprintable() and not rest.startswith(("\n", "\t")):
            causes.append(f"remove the invisible character U+{ord(rest[0]):04X}")
        causes += [cause for start, cause in _MESSAGES.items() if error.msg.startswith(start)]
        return self._fault(error.pos, causes[0] if causes else f"not valid JSON: {error.msg}")

    def _fault(self, offset: int, cause: str | Invalid) -> SpecError:
        line = self._text.count("\n", 0, offset) + 1
        column = offset - self._text.rfind("\n", 0, offset)
        problem = Invalid(cause) if isinstance(cause, str) else cause
        return problem.as_error(f"{self._origin}, line {line}, column {column}: ")


def _parse_int(digits: str) -> int | float:
    # int() refuses thousands of digits. As a float, the number is refused by its field, by name.
    return int(digits) if len(digits) < 100 else float(digits)
