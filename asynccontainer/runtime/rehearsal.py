"""What the launcher does before its first fork, so that the forks write to fewer pages."""

import gc
import os
from contextlib import suppress

from asynccontainer.linux.process import identify
from asynccontainer.runtime import protocol
from asynccontainer.runtime.loop import Loop
from asynccontainer.runtime.steps import Failure, step

_ROUNDS = 60
_PAGE = 4096
# The sizes of block that Python's allocator keeps pools of, and what a `bytes` needs of one.
_BLOCKS, _BYTES_HEADER = range(48, 513, 16), 34
_MOST_PLUGS = 2000


def rehearse() -> None:
    """Python rewrites code and fills caches on first use."""
    for _ in range(_ROUNDS):
        ours, theirs = protocol.light_pair()
        with suppress(Failure), step("rehearse"):
            ours.setblocking(False)
            if protocol.send(ours, "rehearsal", [0], pid=identify(os.getpid()).pid):
                match protocol.receive(theirs, 1):
                    case {"descriptors": [passed]}:
                        os.close(passed)
            loop = Loop()
            loop.on(ours.fileno(), rehearse)
            loop.forget(ours.fileno())
        ours.close()
        theirs.close()


def plug_holes() -> list[bytes]:
    """Fill the heap's scattered free blocks, so that a fork's new objects lie side by side."""
    gc.collect()
    plugs: list[bytes] = []
    for block in _BLOCKS:
        in_a_row = 0
        for _ in range(_MOST_PLUGS):
            plug = bytes(block - _BYTES_HEADER)
            in_a_row = in_a_row + 1 if plugs and id(plug) == id(plugs[-1]) + block else 0
            plugs.append(plug)
            if in_a_row * block >= _PAGE:
                break
    return plugs
