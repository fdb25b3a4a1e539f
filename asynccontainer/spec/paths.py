"""Paths on the host and in the container, and the volumes that join them."""

import os
import stat
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

import msgspec

from asynccontainer.spec.forms import BOOLEAN, Form, list_of, plain, read_text, record
from asynccontainer.spec.problems import Invalid, expected, show

_PATH_MAX = 4096


class View:
    """How the host's paths are looked at. An agent has another for each user that it serves."""

    # False for a spec that will run on another host, which then checks the paths itself.
    is_here = True

    def expand(self, path: str) -> str:
        """The path with `~` replaced by the user's home directory."""
        return os.path.expanduser(path)

    def resolve(self, path: str) -> str:
        """The path without symbolic links."""
        return os.path.realpath(path)

    def mode(self, path: str) -> int:
        """The file's type and permissions. Raises OSError."""
        return os.stat(path).st_mode


_OWN_VIEW = View()
VIEW = ContextVar("view", default=_OWN_VIEW)


def exists(path: str) -> bool:
    """Whether the path exists in the current view."""
    try:
        VIEW.get().mode(path)
    except (OSError, ValueError):
        return False
    return True


def _read_path(value: object) -> str:
    path = read_text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not 0 < len(path.encode()) < _PATH_MAX:
        raise expected(f"a path of 1 to {_PATH_MAX - 1} bytes", path)
    return path


def _normalise(path: str) -> str:
    # normpath alone keeps a leading "//".
    return os.path.normpath("/" + path.lstrip("/"))


def absolute(path: str, base: Path | None) -> str:
    """A path of the host, as the shell would find it from `base`."""
    _read_path(path)  # The time to resolve one grows with the square of its length.
    if path == "~" or path.startswith("~/"):
        path = VIEW.get().expand(path)
    if base is not None:
        path = os.path.join(base, path)
    if not path.startswith("/"):
        try:
            path = os.path.join(os.getcwd(), path)
        except OSError:
            raise Invalid("the working directory is gone; use an absolute path") from None
    # After a symbolic link, ".." is not the directory that the text suggests.
    return VIEW.get().resolve(path) if ".." in path.split("/") else _normalise(path)


def host_path(kind: str, fits: Callable[[int], bool] = lambda _mode: True) -> Form:
    """A path that exists on the host, with a file mode that `fits`."""

    def read(value: object, base: Path | None) -> str:
        path = read_text(absolute(_read_path(value), base))
        if not VIEW.get().is_here:
            return path
        try:
            mode = VIEW.get().mode(path)
        except FileNotFoundError:
            raise Invalid(f"{show(path)} does not exist; give the path of {kind}") from None
        except OSError as error:
            raise Invalid(f"cannot use {show(path)}: {error.strerror}") from None
        if not fits(mode):
            raise Invalid(f"{show(path)} is not {kind}")
        return path

    return Form(read, {"type": "string", "minLength": 1})


def _read_container_path(value: object) -> str:
    path = _read_path(value)
    if not path.startswith("/"):
        raise expected('an absolute path in the container, such as "/work"', path)
    return _normalise(path)


def _check_target(target: str) -> str:
    if target == "/":
        raise Invalid('a volume cannot replace the root; use "rootfs" for that')
    if target in ("/dev", "/proc") or target.startswith("/proc/"):
        raise Invalid(f"a volume cannot cover the container's own {show(target)}; mount elsewhere")
    return target


CONTAINER_PATH = plain(_read_container_path, type="string", pattern="^/")
DIRECTORY = host_path("a directory", stat.S_ISDIR)
DEVICE = host_path("a device node", lambda mode: stat.S_ISCHR(mode) or stat.S_ISBLK(mode))
_SOURCE = host_path("a file or directory on the host")
TARGET = CONTAINER_PATH.then(_check_target)


class Volume(msgspec.Struct, frozen=True):
    """A file or directory of the host, seen in the container. Both paths are absolute."""

    source: Annotated[str, _SOURCE]
    target: Annotated[str, TARGET]
    read_only: Annotated[bool, BOOLEAN] = False


_VOLUME_OBJECT = record(
    Volume,
    hints={
        **dict.fromkeys(("src", "host", "host_path"), "source"),
        **dict.fromkeys(("dst", "destination", "container", "container_path"), "target"),
        **dict.fromkeys(("ro", "mode"), "read_only"),
    },
)


def _read_volume(value: object, base: Path | None) -> Volume:
    if isinstance(value, str):
        match value.split(":"):
            case [source, target] | [source, target, "rw"]:
                value = Volume(source, target)
            case [source, target, "ro"]:
                value = Volume(source, target, read_only=True)
            case _:
                raise expected('"SOURCE:TARGET[:ro]" or {"source": ..., "target": ...}', value)
    volume: Volume = _VOLUME_OBJECT.read(value, base)
    return volume


_VOLUME_TEXT = {"type": "string", "pattern": "^[^:]+:/[^:]*(:r[ow])?$"}
_VOLUME = Form(_read_volume, {"anyOf": [_VOLUME_TEXT, _VOLUME_OBJECT.schema]})
VOLUMES = list_of(_VOLUME)
