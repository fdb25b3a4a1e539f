"""Where images come from: registries, OCI layouts and archives. All of it blocks."""

import hashlib
import os

from asynccontainer.auth.principal import Principal
from asynccontainer.images.sources.model import (
    Access,
    Config,
    ImageLayer,
    ImageSource,
    ResolvedImage,
    Unavailable,
)
from asynccontainer.images.sources.rights import is_file, open_regular, status_of, unreadable
from asynccontainer.spec.images import Reference
from asynccontainer.spec.problems import show

__all__ = [
    "Access",
    "Config",
    "ImageLayer",
    "ImageSource",
    "ResolvedImage",
    "Unavailable",
    "fingerprint",
    "open_source",
]


def open_source(reference: Reference, access: Access) -> ImageSource:
    """The source that a reference names."""
    # Imported late: an HTTP client takes longer to load than a small image takes to unpack.
    if reference.is_local:
        from asynccontainer.images.sources.local import LocalSource

        return LocalSource(reference, access)
    from asynccontainer.images.sources.registry import RegistrySource

    return RegistrySource(reference, access)


def fingerprint(reference: Reference, principal: Principal) -> str | None:
    """A cheap value that changes when a local image does; None for a registry's."""
    if not reference.is_local:
        return None
    # Blobs are named by their content, so a layout changes only through its index.
    is_layout = reference.transport == "oci"
    path = os.path.join(reference.path, "index.json") if is_layout else reference.path
    try:
        status = status_of(path, principal)
        facts = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        if is_layout and is_file(path, principal):
            # Two writes within one tick of the clock leave the same times.
            with open_regular(path, principal) as index:
                facts += f":{hashlib.sha256(index.read(1 << 16)).hexdigest()}"
    except OSError as error:
        raise unreadable(error, f"cannot read {show(path)}: {error.strerror}") from None
    return facts
