"""What the import contracts in pyproject.toml cannot say, since they list what is forbidden."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# `compression` joined the standard library in Python 3.14.
STANDARD = sys.stdlib_module_names | {"compression"}
PURE = {
    *("__future__", "abc", "bisect", "collections", "contextlib", "dataclasses", "enum"),
    *("fractions", "functools", "heapq", "itertools", "math", "msgspec", "operator", "typing"),
}


def imported_by(directory):
    """The top-level names of all other packages that the directory's modules import."""
    names = set()
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - {"asynccontainer"}


def test_the_contract_of_the_runtime_names_every_third_party_package():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [listed] = [
        each["forbidden_modules"]
        for each in contracts["contracts"]
        if "asynccontainer.runtime" in each.get("source_modules", ())
    ]
    assert imported_by("asynccontainer") - STANDARD == set(listed)


def test_the_scheduler_imports_only_modules_without_io_or_a_clock():
    assert imported_by("asynccontainer/scheduler") - PURE == set()


def test_only_the_task_that_hosts_a_sessions_group_is_outside_a_task_group():
    bare = re.compile(r"\b(create_task|ensure_future)\(")
    paths = (ROOT / "asynccontainer").rglob("*.py")
    found = [path.name for path in paths if bare.search(path.read_text())]
    assert found == ["session.py"]


def test_the_runtime_calls_nothing_of_exit_stack_that_imports_on_first_use():
    # From Python 3.15 these import `inspect`, and the launcher's forks can import nothing.
    paths = [
        path
        for name in ("runtime", "linux")
        for path in (ROOT / "asynccontainer" / name).rglob("*.py")
    ]
    assert [
        path for path in paths if re.search(r"\.(enter_context|push)\(", path.read_text())
    ] == []
