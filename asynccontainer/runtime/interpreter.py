"""Starting a function of this package in a fresh interpreter."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

_HOME = str(Path(__file__).parents[2])


def python_command(function: str, *arguments: str, libraries: Iterable[str] = ()) -> list[str]:
    """`function` is "module:name" within the package, and is given the arguments as text.

    It can import the standard library, this package, and what is in the folders `libraries`.
    """
    module, name = function.split(":")
    folders = [_HOME, *libraries]
    first = 1 + len(folders)
    program = (
        f"import sys; sys.path += sys.argv[1:{first}]; "
        f"from asynccontainer.{module} import {name}; {name}(*sys.argv[{first}:])"
    )
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", program, *folders, *arguments]


def python_environment() -> dict[str, str]:
    # Some interpreters need it to find their own library.
    return {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
