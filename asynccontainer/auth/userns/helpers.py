"""Helper processes that run in the engine's user namespace. Every call blocks."""

import errno
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from asynccontainer.auth.userns.namespace import user_namespace
from asynccontainer.auth.userns.ranges import Ranges
from asynccontainer.errors import Error
from asynccontainer.linux.paths import remove_tree
from asynccontainer.runtime.interpreter import python_command, python_environment


def run_inside(operation: str, *paths: str) -> None:
    """Run an operation of `runtime.helpers.userns` as the namespace's root, or raise OSError."""
    namespace = user_namespace()
    assert namespace
    descriptor = namespace.descriptor()
    _run("userns:run_in_namespace", [str(descriptor), operation], paths, [descriptor])


def remove_trees_as(
    uids: Ranges, gids: Ranges, groups: Sequence[int], paths: Sequence[str]
) -> None:
    """Delete trees with no more than the rights of a member who has these ids, or raise OSError."""
    _run("member_removal:main", [json.dumps({"uids": uids, "gids": gids, "groups": groups})], paths)


def _run(
    helper: str, arguments: list[str], paths: Sequence[str], descriptors: Sequence[int] = ()
) -> None:
    done = subprocess.run(
        python_command(f"runtime.helpers.{helper}", *arguments, *paths),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        cwd="/",
        env=python_environment(),
    )
    if done.returncode:
        code = done.returncode if done.returncode > 0 else errno.EINTR
        raise OSError(code, os.strerror(code), paths[0])


def remove_any_tree(path: str | os.PathLike[str]) -> None:
    """Like `remove_tree`, also where subordinate ids own the files."""
    try:
        remove_tree(path)
    except PermissionError as refused:
        if user_namespace() is None:
            raise
        try:
            run_inside("remove", os.path.abspath(path))
        except Error:
            raise refused from None


def run_probe(directory: Path, seconds: float) -> str:
    """What the process that probes the host prints, or nothing if it cannot be run in time."""
    namespace = user_namespace()
    descriptors = [namespace.descriptor()] if namespace else []
    command = python_command("runtime.helpers.probe:main", str(directory), *map(str, descriptors))
    try:
        return subprocess.run(
            command,
            input=b"",
            capture_output=True,
            timeout=seconds,
            pass_fds=descriptors,
            cwd="/",
            env=python_environment(),
        ).stdout.decode()
    except (OSError, subprocess.TimeoutExpired):
        return ""
