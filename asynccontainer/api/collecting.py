"""Output that is kept in memory, up to a cap."""

from io import BytesIO

from asynccontainer.errors import Error, OutputLimitError
from asynccontainer.status import LogChunk, Reason, Result, Status

MAX_OUTPUT = 128 << 20
# As on the command line: a command that was cut short has not succeeded, whatever it returned.
_CODE_BY_REASON: dict[Reason | None, int] = {Reason.TIMEOUT: 124, Reason.IDLE: 124, Reason.OOM: 137}


def check_max_output(most: object) -> None:
    """Refuse a `max_output` that is not a number of bytes."""
    if most is not None and (type(most) is not int or most < 0):
        raise Error(f"max_output must be a number of bytes, 0 or more, not {most!r:.80}")


class Collector:
    """The first `most` bytes of each stream. With None, more than the default is an error."""

    def __init__(self, most: int | None) -> None:
        check_max_output(most)
        self._may_truncate = most is not None
        self._most = MAX_OUTPUT if most is None else most
        self._kept = {"stdout": BytesIO(), "stderr": BytesIO()}
        self._is_cut = self._has_gap = False

    def add(self, chunk: LogChunk) -> None:
        """Keep as much of a chunk as fits."""
        kept = self._kept[chunk.stream]
        room = self._most - kept.tell()
        kept.write(chunk.data[:room])
        self._is_cut |= len(chunk.data) > room
        self._has_gap |= chunk.is_gap

    def result(self, status: Status) -> Result:
        """The result of a command that ended with this status."""
        result = Result(
            exit_code=_CODE_BY_REASON.get(status.reason, status.exit_code),
            stdout=self._kept["stdout"].getvalue(),
            stderr=self._kept["stderr"].getvalue(),
            status=status,
            truncated=self._is_cut or self._has_gap,
        )
        if self._is_cut and not self._may_truncate:
            raise OutputLimitError(
                f"the command printed more than {MAX_OUTPUT >> 20} MiB on one stream\n"
                "Give max_output to keep more or to accept a cut, or stream the output.",
                result,
            )
        if self._has_gap and not self._may_truncate:
            raise OutputLimitError(
                "part of the command's output is missing from its log; stderr marks the place\n"
                "Give max_output to accept that.",
                result,
            )
        return result
