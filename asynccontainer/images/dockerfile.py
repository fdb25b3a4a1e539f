"""Finding the images that a Dockerfile needs. Running it, and judging it, is left to buildah."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{[^{}]*\})*))?\})")
_HEREDOC = re.compile(r"""\d*<<-?(["']?)([A-Za-z_]\w*)\1""")
_SOURCE = re.compile(r"--from=(.+)|--mount=(?:.*,)?from=([^,]+).*")


@dataclass
class _Stage:
    name: str
    base: str
    # What it copies from and mounts.
    sources: list[str] = field(default_factory=list)


def images_for(text: str, build_args: Mapping[str, str], target: str | None) -> list[str]:
    """The images that the target stage, or else the last, is made from, as the file spells them."""
    stages = _stages(text, build_args)
    wanted = {at for at, stage in enumerate(stages) if stage.name == (target or "").lower()}
    wanted = wanted if target else {len(stages) - 1}
    images: list[str] = []
    for at in reversed(range(len(stages))):
        if at in wanted:
            earlier = {stage.name: number for number, stage in enumerate(stages[:at])}
            earlier |= {str(number): number for number in range(at)}
            for name in (stages[at].base, *stages[at].sources):
                if name.lower() in earlier:
                    wanted.add(earlier[name.lower()])
                elif name not in ("", "scratch"):
                    images.append(name)
    return list(dict.fromkeys(images))


def _stages(text: str, build_args: Mapping[str, str]) -> list[_Stage]:
    stages: list[_Stage] = []
    values: dict[str, str] = {}
    for verb, words in _instructions(text):
        if verb == "ARG" and not stages:
            for word in words:
                name, equals, default = word.partition("=")
                if name in build_args or equals:
                    values[name] = build_args.get(name, _expand(default, values))
        elif verb == "FROM" and (operands := [w for w in words if not w.startswith("--")]):
            name = operands[2].lower() if len(operands) == 3 else ""
            stages.append(_Stage(name, _expand(operands[0], values)))
        elif verb in ("COPY", "RUN") and stages:
            for word in words:
                if not word.startswith("--"):
                    break
                if found := _SOURCE.fullmatch(_expand(word, values)):
                    stages[-1].sources.append(found[1] or found[2])
    return stages


def _instructions(text: str) -> Iterator[tuple[str, list[str]]]:
    directive = re.match(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*(\S)", text, re.IGNORECASE)
    escape = directive[1] if directive else "\\"
    lines, joined = iter([*text.splitlines(), "END"]), ""
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        joined += line.rstrip()
        if joined.endswith(escape):
            joined = joined[:-1]
            continue
        (verb, *words), joined = _WORD.findall(joined) or [""], ""
        yield verb.upper(), words
        if verb.upper() in ("RUN", "COPY", "ADD"):
            for heredoc in filter(None, map(_HEREDOC.fullmatch, words)):
                for body in lines:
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
