"""Deleting trees as a member, whose subordinate ids may own files in them."""

import errno
import json
import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from asynccontainer.linux.attributes import die_with_parent
from asynccontainer.linux.paths import remove_tree
from asynccontainer.runtime.init import member


def main(ids: str, *paths: str) -> None:
    """Become the member whose `IdMap` is in the JSON `ids`, and delete. Exit with the errno."""
    id_map: Any = SimpleNamespace(**json.loads(ids))
    member.become(id_map, member.make_namespace(id_map.uids, id_map.gids))
    die_with_parent()
    try:
        for path in paths:
            with suppress(FileNotFoundError):  # Another removal is at it too.
                remove_tree(path)
    except OSError as error:
        os._exit(error.errno or errno.EIO)
