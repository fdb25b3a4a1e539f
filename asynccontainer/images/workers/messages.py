"""What the engine and a pull's or a fetch's worker tell each other, one line each."""

import json
from typing import Any, Literal

import msgspec

from asynccontainer.errors import Error, HostError, NoSpaceError
from asynccontainer.images.sources import Access, Config, Layer, Resolved, Unavailable
from asynccontainer.spec.images import Reference


class Resolve(msgspec.Struct, tag=True):
    """The first order. Layers go beneath `shelf`."""

    reference: Reference
    access: Access
    shelf: str
    # What the reference stood for at its last pull.
    known: Resolved | None = None


class ReadConfig(msgspec.Struct, tag=True):
    """The first and only order, for the config of an image whose layers are stored."""

    reference: Reference
    access: Access
    shelf: str
    digest: str


class Unpack(msgspec.Struct, tag=True):
    layer: Layer
    folder: str
    max_size: int


class Prove(msgspec.Struct, tag=True):
    """Read a layer that is on the shelf already, to show that the source has it."""

    layer: Layer
    max_size: int


class Found(msgspec.Struct, tag=True):
    image: Resolved


class FoundConfig(msgspec.Struct, tag=True):
    config: Config


class Read(msgspec.Struct, tag=True):
    diff_id: str
    done: int


class Unpacked(msgspec.Struct, tag=True):
    """The layer is whole, verified and durable."""

    diff_id: str
    size: int


class Proven(msgspec.Struct, tag=True):
    diff_id: str


class Failed(msgspec.Struct, tag=True):
    message: str
    cause: Literal["request", "host", "room", "source"]

    @classmethod
    def of(cls, error: Error) -> "Failed":
        message = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, Unavailable):
            return cls(message, "source")
        if isinstance(error, NoSpaceError):
            return cls(message, "room")
        return cls(message, "host" if isinstance(error, HostError) else "request")

    def error(self) -> Error:
        kinds = {"request": Error, "host": HostError, "room": NoSpaceError, "source": Unavailable}
        return kinds[self.cause](self.message)


Order = Resolve | ReadConfig | Unpack | Prove
Report = Found | FoundConfig | Read | Unpacked | Proven | Failed


# Through `json`, which unlike msgspec carries paths and variables that are not UTF-8.
def encode(message: msgspec.Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, form: Any) -> Any:
    return msgspec.convert(json.loads(line), form)
