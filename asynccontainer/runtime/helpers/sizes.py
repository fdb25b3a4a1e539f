"""The program that measures trees for `df` and `ps --size`, so that the engine never walks one."""

import json
import os
import sys
from types import SimpleNamespace
from typing import Any

from asynccontainer.linux import namespaces
from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import open_plainly
from asynccontainer.linux.tree_size import Size, measure
from asynccontainer.runtime.disk_image import open_storage
from asynccontainer.runtime.init import member

SECONDS_FOR_A_TREE = 120

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def main(*user_namespace: str) -> None:
    """Read an `id_map` and `trees` as JSON, and print a line with the size of each tree.

    A tree is a path, or a container's directory and the name of a part of its storage.
    """
    request = json.loads(sys.stdin.readline())
    for descriptor in user_namespace:
        namespaces.join(int(descriptor), ["user"])
    if request["id_map"]:
        id_map: Any = SimpleNamespace(**request["id_map"])
        member.become(id_map, member.make_namespace(id_map.uids, id_map.gids))
    die_with_parent()
    os.nice(10)
    linked: set[tuple[int, int]] = set()
    for path, part in request["trees"]:
        try:
            with held(_open(path, part)) as top:
                size = measure(top, SECONDS_FOR_A_TREE, linked)
        except OSError as error:
            size = Size(0, is_complete=isinstance(error, FileNotFoundError))
        print(json.dumps(size), flush=True)


def _open(path: str, part: str | None) -> int:
    if part is None:
        return open_plainly(path, _DIRECTORY)
    with held(open_storage(path)) as storage:
        return os.open(part, _DIRECTORY | os.O_NOFOLLOW, dir_fd=storage)
