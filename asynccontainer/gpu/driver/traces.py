"""Taking the driver out of the loader's files, which also hold what the container has changed."""

import os
from collections.abc import Callable
from functools import partial

from asynccontainer.gpu.driver import ld_cache, loader
from asynccontainer.linux.paths import read_in_root

_MAX_CONF = 64 << 10


def cleaners(upper: int) -> dict[str, Callable[[bytes, bytes], bytes]]:
    """By path, what cleans each such file of a writable layer. None, if it never had the driver.

    Each takes the file and the image's own, which it gives back if only the driver was added.
    """
    directories = read_in_root(upper, loader.OUR_CONF, _MAX_CONF).splitlines()
    if not directories:
        return {}

    def is_drivers(entry: ld_cache.CacheEntry) -> bool:
        return os.path.dirname(entry.path) in directories

    def without_lines(text: bytes, original: bytes, default: bytes = b"") -> bytes:
        lines = text.split(b"\n")
        for directory in set(directories).intersection(lines):
            lines.remove(directory)
        text = b"\n".join(lines)
        return original if text == (original or default) else text

    return {
        ld_cache.PATH: partial(ld_cache.unmerged, is_added=is_drivers),
        loader.CONF: without_lines,
        loader.MUSL_PATH: partial(without_lines, default=loader.MUSL_DEFAULT),
    }
