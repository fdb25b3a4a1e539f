"""Handing environment variables to Docker's command, with no value in its arguments."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from asynccontainer.linux.descriptors import memfd_create

# Docker reads its file with a buffer of 64 KiB for a line.
_LONGEST_LINE = 65_000
# These would act on the command itself, its loader, its helpers or a wrapper's shell.
_STEERING = re.compile(
    r"(DOCKER|BUILDX|CONTAINERS?|LD|NV|XDG|SSH|SSL|LC|MALLOC|GLIBC|GCONV|OTEL)_.*"
    r"|(BASH|PYTHON).*|.*_PROXY|GO(DEBUG|GC|MAXPROCS|MEMLIMIT|TRACEBACK)"
    r"|(CD|LOC|NLS)?PATH|HOME|TMPDIR|ENV|IFS|PS[0-4]|SHELLOPTS|(OLD)?PWD|LANG|HOSTALIASES",
    re.IGNORECASE,
)


class EnvArguments(NamedTuple):
    """The flags, environment and descriptor with which Docker's command gets the variables."""

    flags: list[str]
    # For the command, which must also inherit `descriptor`.
    environment: dict[str, str]
    descriptor: int


def obstacle(variables: Mapping[str, str]) -> str | None:
    """The cause and the remedy, if one of these cannot be passed through Docker's command."""
    for name, value in variables.items():
        if _fits_a_line(name, value):
            continue
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or _STEERING.fullmatch(name):
            return (
                f"the environment variable {name[:80]!r} cannot pass through Docker's command\n"
                "Give it another name, or a plain name and a value of one line under 64 kB."
            )
    return None


@contextmanager
def handed_over(
    variables: Mapping[str, str], environment: Mapping[str, str], unset: Collection[str] = ()
) -> Iterator[EnvArguments]:
    """Pass the variables in a file, and through the environment those that a file cannot hold.

    A bare name that is not set unsets the image's variable.
    """
    inherited = {name: text for name, text in variables.items() if not _fits_a_line(name, text)}
    with open(memfd_create("variables"), "wb") as file:
        for name, text in variables.items():
            if name not in inherited:
                file.write(os.fsencode(f"{name}={text}\n"))
        file.flush()
        flags = [f"--env-file=/dev/fd/{file.fileno()}"]
        flags += [f"--env={name}" for name in (*inherited, *unset)]
        kept = {name: text for name, text in environment.items() if name not in unset}
        yield EnvArguments(flags, kept | inherited, file.fileno())


def _fits_a_line(name: str, value: str) -> bool:
    is_plain = re.fullmatch(r"[^\s#\ufeff]\S*", name) and not re.search(r"[\r\n]", value)
    return bool(is_plain) and len(os.fsencode(name + value)) < _LONGEST_LINE
