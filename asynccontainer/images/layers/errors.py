"""The ways in which a layer is refused."""

from asynccontainer.errors import Error


class Malformed(Error):
    """The layer's bytes make no sense, which damage in transit would explain."""


def too_many_bytes(limit: int) -> Error:
    """The error for a layer that unpacks to more than the limit."""
    return Error(f"its unpacked size is past the limit of {limit:,} bytes")


def shown(name: bytes) -> str:
    """A name from the layer, fit for a terminal."""
    return repr(name[:200].decode(errors="replace")) + "..." * (len(name) > 200)
