"""Starting a function of this package in a fresh interpreter."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

_HOME = str(Path(__file__).parents[2])


def python_command(function: str, *arguments: str, libraries: Iterable[str] = ()) -> list[str]:
    """The command line that calls `function`, "module:name" in this package, with text arguments.

    It can import the standard library, this package, and what is in the directories `libraries`.
    """
    module, name = function.split(":")
    directories = [_HOME, *libraries]
    first = 1 + len(directories)
    program = (
        f"import sys; sys.path += sys.argv[1:{first}]; "
        f"from asynccontainer.{module} import {name}; {name}(*sys.argv[{first}:])"
    )
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", program, *directories, *arguments]


def python_environment() -> dict[str, str]:
    """The environment for a `python_command`."""
    # Some interpreters need it to find their own library.
    return {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
