"""Naming the steps of a launch, so that an error alone locates the failure."""

import errno
from types import TracebackType
from typing import Literal

_NEEDS_PRIVILEGE = (
    "Run as root, on a host (or in a privileged container) that allows namespaces and mounts."
)
_REMEDIES = {
    errno.EPERM: _NEEDS_PRIVILEGE,
    errno.EACCES: "Choose a path that you may open, or have its owner let you.",
    errno.ENOSYS: "It needs Linux 5.14 or later, with no seccomp filter around the agent.",
    errno.ENOSPC: "Free space in the state directory, or raise the limits in /proc/sys/user.",
    errno.EAGAIN: "There are too many processes: end some, or raise resources.pids.",
    errno.ENOENT: "Bring that path back, or take it out of the spec.",
    errno.EROFS: "Choose a path that exists, or one outside the read-only directory.",
    errno.ENOTDIR: "Choose another path: this one has a file where a directory is needed.",
}
_MAX_TEXT = 1000


class Failure(Exception):
    """A step that failed. With `errno` and `is_hosts` the engine tells whose fault that is."""

    def __init__(
        self,
        text: str,
        exec_error: Literal["not_found", "not_executable"] | None = None,
        *,
        errno: int | None = None,
        is_hosts: bool = False,
    ) -> None:
        super().__init__(text[:_MAX_TEXT])
        self.exec_error = exec_error
        self.errno = errno
        self.is_hosts = is_hosts

    def as_fields(self) -> dict[str, object]:
        """The fields of a `failed` message."""
        cause = {"errno": self.errno, "is_hosts": self.is_hosts}
        return {"text": str(self), "exec_error": self.exec_error, **cause}


class step:
    """A block in which any error becomes a Failure that says what was being done.

    With `on_host`, the block opens what the host had when the request was accepted, so a path
    that is missing now is the host's fault.
    """

    def __init__(self, action: str, *, on_host: bool = False) -> None:
        self.action = action
        self.on_host = on_host

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or isinstance(error, Failure):
            return
        text = f"cannot {self.action}: "
        if isinstance(error, OSError) and error.errno:
            text += f"{error.strerror}"
            if error.filename and not self.action.endswith(f" {error.filename}"):
                text += f" ({error.filename})"
            if error.errno in _REMEDIES:
                text += f"\n{_REMEDIES[error.errno]}"
        else:
            text += str(error) or type(error).__name__
        number = error.errno if isinstance(error, OSError) else None
        is_hosts = self.on_host and number == errno.ENOENT
        raise Failure(text, errno=number, is_hosts=is_hosts) from None
