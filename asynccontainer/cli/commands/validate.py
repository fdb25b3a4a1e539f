"""`validate`, `convert` and `schema`, and the reading of a spec file, which needs no agent."""

from __future__ import annotations

import json
import os
import select
from types import SimpleNamespace
from typing import TYPE_CHECKING

from asynccontainer.cli.display import output
from asynccontainer.errors import SpecError
from asynccontainer.spec.formats.dialects import dialect_of

if TYPE_CHECKING:
    from asynccontainer.spec import Spec
    from asynccontainer.spec.formats.mesos import Conversion


# One byte more than a spec may have: enough to refuse it, even if it never ends.
_MOST_BYTES = 2**20 + 1


class SpecInput:
    """A spec's bytes, the directory where its relative paths start, and its name in messages."""

    def __init__(self, path: str) -> None:
        self.origin = "standard input" if path == "-" else path
        try:
            self.base = os.getcwd() if path == "-" else _directory_of(path)
            self.raw = _read(path)
        except OSError as error:
            raise SpecError(
                f"cannot read {self.origin!r}: {error.strerror}\n"
                "Give the path of a JSON spec, or - for standard input."
            ) from None

    def decode(self) -> Spec:
        """The checked spec."""
        from pathlib import Path

        from asynccontainer.spec import decode_spec

        return decode_spec(self.raw, Path(self.base), self.origin)

    def is_job_file(self) -> bool:
        """Whether it is a Mesos task or a Marathon app. Bad JSON is left for `decode`."""
        try:
            return dialect_of(json.loads(self.raw)) is not None
        except (ValueError, RecursionError):
            return False

    def convert(self) -> tuple[Conversion, Spec]:
        """A job file and its first instance. It warns of the fields that have no effect."""
        from pathlib import Path

        from asynccontainer.spec.model import decode_job

        conversion, spec = decode_job(self.raw, Path(self.base), self.origin)
        if conversion.warning:
            output.note(f"warning: {conversion.warning}")
        return conversion, spec


def validate(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `validate` command."""
    source = SpecInput(arguments.spec)
    output.write_json((source.convert()[1] if source.is_job_file() else source.decode()).to_dict())


def convert(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `convert` command."""
    source = SpecInput(arguments.spec)
    if not source.is_job_file():
        output.write_json(source.decode().to_dict())
        return
    conversion, checked = source.convert()
    spec = conversion.spec()
    if (count := conversion.job.instances) != 1:
        output.note(f"this is the spec of one instance, and the app has {count}")
    if count > 1:
        del spec["name"]  # So that it can be launched that many times.
    output.write_json({key: spec[key] for key in checked.__struct_fields__ if key in spec})


def schema(arguments: SimpleNamespace, settings: dict[str, str]) -> None:
    """The `schema` command."""
    from asynccontainer.spec import json_schema

    output.write_json(json_schema())


def _directory_of(path: str) -> str:
    # A pipe, such as the shell's <(...), has no directory that its author could have meant.
    if path == "/dev/stdin" or not os.path.isfile(path):
        return os.getcwd()
    return os.path.realpath(os.path.dirname(path))


def _read(path: str) -> bytes:
    if path == "-" and os.isatty(0):
        output.note("type the spec, then Ctrl-D")
    fd = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY)
    raw = bytearray()
    try:
        while len(raw) < _MOST_BYTES:
            try:
                part = os.read(fd, _MOST_BYTES - len(raw))
            except BlockingIOError:
                select.select([fd], [], [])
                continue
            if not part:
                break
            raw += part
    finally:
        os.close(fd)
    return bytes(raw)
