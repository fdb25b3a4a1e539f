"""The process that turns a container's writable layer into a stored layer.

It packs a tar and unpacks that as a pull would. So the stored files are exactly what the `diff_id`
says, and a layer that other users come to share holds nothing of its maker's choosing beyond that.
"""

import os
import resource
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from asynccontainer.errors import error_for
from asynccontainer.gpu.driver import traces
from asynccontainer.images import disk
from asynccontainer.images.layers.packing import END_OF_ARCHIVE
from asynccontainer.images.layers.unpacking import unpack_new
from asynccontainer.images.layers.writable import WritableLayer
from asynccontainer.images.workers import messages
from asynccontainer.images.workers.entry import enter, fatal
from asynccontainer.runtime import disk_image


def main(engine_pid: str, user_namespace: str | None = None) -> None:
    """Carry out one `Commit`."""
    enter(engine_pid, user_namespace)
    request = messages.decode(sys.stdin.buffer.readline(), messages.Commit)
    # The walk holds a descriptor for each level of directories.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    draft = Path(request.draft)
    with fatal(draft.parents[1], "commit"):
        file_system = os.open(draft.parent, os.O_RDONLY | os.O_DIRECTORY)
        draft.mkdir(0o700)
        (draft / disk.ROOT).mkdir(0o755)
        diff_id, size = unpack_new(
            _tar(request),
            str(draft / disk.ROOT),
            max_size=request.max_size,
            for_member=request.owners.uids is not None,
            recipe=draft / disk.RECIPE,
        )
        messages.report(messages.Read(diff_id, size))
        (draft / disk.DRAFT_MARKER).write_text(f"{size}\n")
        disk.sync_file_system(file_system)
        messages.report(messages.Unpacked(diff_id, size))


def _tar(request: messages.Commit) -> Iterator[bytes]:
    pieces: Iterable[bytes] = [END_OF_ARCHIVE]
    try:
        if request.container:
            upper = disk_image.open_upper(request.container)
            below = [Path(each) for each in request.layers]
            cleaners = traces.cleaners(upper)
            pieces = WritableLayer(upper, below, request.owners, request.injected, cleaners)
        yield from pieces
    except OSError as error:
        raise error_for(error, f"cannot read the container's files: {error.strerror}") from None
