"""Which capabilities a container gets."""

from asynccontainer.errors import Error
from asynccontainer.linux.capabilities import mask_of
from asynccontainer.spec import Capabilities
from asynccontainer.spec.privileges import DEFAULT_CAPABILITIES


def choose(changes: Capabilities, available: int) -> int:
    """The capability mask. As in Docker, a name wins over ALL, and adding wins over dropping."""
    added = [name for name in changes.add if name != "ALL"]
    dropped = mask_of(name for name in changes.drop if name != "ALL")
    if lacking := [name for name in added if not mask_of([name]) & available]:
        raise Error(
            f"cannot add the capability {', '.join(lacking)}, which the engine itself lacks\n"
            "Leave it out of capabilities.add, or start the engine with it."
        )
    if "ALL" in changes.add:
        return available & ~dropped
    kept = 0 if "ALL" in changes.drop else mask_of(DEFAULT_CAPABILITIES) & available & ~dropped
    return kept | mask_of(added)
