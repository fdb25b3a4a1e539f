"""What the engine and a pull's or a fetch's worker tell each other, one line each."""

import json
from typing import Any, Literal

import msgspec

from asynccontainer.errors import Error, HostError, NoSpaceError
from asynccontainer.images.sources import Access, Config, ImageLayer, ResolvedImage, Unavailable
from asynccontainer.spec.images import Reference


class Resolve(msgspec.Struct, tag=True):
    """The first request. Layers go beneath `layer_store`."""

    reference: Reference
    access: Access
    layer_store: str
    # What the reference stood for at its last pull.
    known: ResolvedImage | None = None


class ReadConfig(msgspec.Struct, tag=True):
    """The first and only request, for the config of an image whose layers are stored."""

    reference: Reference
    access: Access
    layer_store: str
    digest: str


class Unpack(msgspec.Struct, tag=True):
    layer: ImageLayer
    directory: str
    max_size: int


class Prove(msgspec.Struct, tag=True):
    """Read a layer that is in the layer store already, to show that the source has it."""

    layer: ImageLayer
    max_size: int


class FoundImage(msgspec.Struct, tag=True):
    image: ResolvedImage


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


WorkerRequest = Resolve | ReadConfig | Unpack | Prove
WorkerReport = FoundImage | FoundConfig | Read | Unpacked | Proven | Failed


# Through `json`, which unlike msgspec carries paths and variables that are not UTF-8.
def encode(message: msgspec.Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, form: Any) -> Any:
    return msgspec.convert(json.loads(line), form)
