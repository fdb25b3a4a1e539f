"""The images that a Dockerfile names. Running it, and judging it, is left to buildah."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

_WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{[^{}]*\})*))?\})")
_HEREDOC = re.compile(r"""\d*<<-?(["']?)([A-Za-z_]\w*)\1""")
_SOURCE = re.compile(r"""(?:--from=|--mount=(?:.*,)?from=)([^,]+).*""")


class _Instruction(NamedTuple):
    lines: range
    # Its lines as one, and the words of that, beginning with the verb.
    text: str
    words: list[re.Match[str]]


class _Mention(NamedTuple):
    """The name of an image or a stage, and its place in an instruction's text."""

    name: str
    instruction: _Instruction
    start: int
    end: int


@dataclass
class _Stage:
    name: str
    mentions: list[_Mention]


class Dockerfile:
    """A Dockerfile, and the `images` that its target stage, or else its last, is made from."""

    def __init__(self, text: str, build_args: Mapping[str, str], target: str | None) -> None:
        self._lines = text.split("\n")
        self._mentions = list(_of_images(_stages(text, build_args), target))
        self.images = list(dict.fromkeys(each.name for each in self._mentions))

    def using(self, ids: Mapping[str, str]) -> str:
        """Its text with an id in place of each of `images`. Every line keeps its number."""
        lines, texts = list(self._lines), dict[range, str]()
        for name, instruction, start, end in sorted(self._mentions, key=lambda each: -each.start):
            text = texts.get(instruction.lines, instruction.text)
            texts[instruction.lines] = text[:start] + ids[name] + text[end:]
        for span, text in texts.items():
            lines[span.start : span.stop] = [*[""] * (len(span) - 1), text]
        return "\n".join(lines)


def _of_images(stages: list[_Stage], target: str | None) -> Iterator[_Mention]:
    named = {at for at, stage in enumerate(stages) if stage.name == (target or "").lower()}
    wanted = named if target else {len(stages) - 1}
    for at in reversed(range(len(stages))):
        if at in wanted:
            earlier = {stage.name: number for number, stage in enumerate(stages[:at]) if stage.name}
            earlier |= {str(number): number for number in range(at)}
            for mention in stages[at].mentions:
                if mention.name.lower() in earlier:
                    wanted.add(earlier[mention.name.lower()])
                elif mention.name not in ("", "scratch"):
                    yield mention


def _stages(text: str, build_args: Mapping[str, str]) -> list[_Stage]:
    stages: list[_Stage] = []
    values: dict[str, str] = {}
    for instruction in _instructions(text):
        verb, words = instruction.words[0][0].upper(), instruction.words[1:]
        flags = list(takewhile(lambda word: word[0].startswith("--"), words))
        if verb == "ARG" and not stages:
            for word in words:
                name, equals, default = word[0].partition("=")
                if name in build_args or equals:
                    values[name] = build_args.get(name, _expand(default, values))
        elif verb == "FROM" and (operands := words[len(flags) :]):
            base = _Mention(_expand(operands[0][0], values), instruction, *operands[0].span())
            stages.append(_Stage(operands[2][0].lower() if len(operands) == 3 else "", [base]))
        elif verb in ("COPY", "RUN") and stages:
            for flag in flags:
                if found := _SOURCE.fullmatch(instruction.text, *flag.span()):
                    name = _expand(found[1], values)
                    stages[-1].mentions.append(_Mention(name, instruction, *found.span(1)))
    return stages


def _instructions(text: str) -> Iterator[_Instruction]:
    directive = re.match(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*(\S)", text, re.IGNORECASE)
    escape = directive[1] if directive else "\\"
    lines, joined, first = enumerate(text.split("\n")), "", None
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        joined, first = joined + line.rstrip(), number if first is None else first
        if joined.endswith(escape):
            joined = joined[:-1]
            continue
        if words := list(_WORD.finditer(joined)):
            yield _Instruction(range(first, number + 1), joined, words)
        joined, first = "", None
        if words and words[0][0].upper() in ("RUN", "COPY", "ADD"):
            for heredoc in filter(None, (_HEREDOC.fullmatch(word[0]) for word in words)):
                for _, body in lines:
                    if body.strip() == heredoc[2]:
                        break


def _expand(word: str, values: Mapping[str, str]) -> str:
    def substitute(found: re.Match[str]) -> str:
        name, operator, other = found[1] or found[2], found[3], found[4]
        value = values.get(name, "")
        if not operator:
            return value
        is_set = bool(value) if operator.startswith(":") else name in values
        if operator.endswith("-"):
            return value if is_set else _expand(other, values)
        return _expand(other, values) if is_set else ""

    return _VARIABLE.sub(substitute, re.sub("[\"']", "", word))
