"""Setting aside a record that cannot be read, so that it locks no other container."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from asynccontainer.engine.store.directory import ContainerDirectory
from asynccontainer.engine.store.record import Outcome, Record, StartMark
from asynccontainer.errors import Error
from asynccontainer.linux.process import identify, open_eldest_child
from asynccontainer.spec import Spec
from asynccontainer.status import Reason

UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)


def salvage(id: str, raw: bytes, cause: Exception, containers: Path) -> Record:
    """A record of the fields that can be read. What still runs is adopted, and nothing starts."""
    directory = ContainerDirectory(containers / id)
    kept = directory.path / "record.damaged"
    with suppress(OSError):
        directory.path.mkdir(0o700, parents=True, exist_ok=True)
        kept.write_bytes(raw)
    unknown = {
        "sequence": 0,
        "name": id,
        "spec": Spec(),
        "owner": "unknown",
        "created": time.time(),
    }
    fields: dict[str, Any] = unknown | _readable_fields(raw) | {"id": id}
    record = Record(**fields)
    record.damage = f"its record is damaged ({str(cause)[:200]}), and is kept as {kept}"
    record.is_last_attempt = True
    if record.outcome is None:
        record.terminated = record.cleaned = False
        record.mark = record.mark or _running_attempt(directory)
        if record.mark is None:
            record.outcome = Outcome(reason=Reason.LOST, finished=time.time())
    return record


def _readable_fields(raw: bytes) -> dict[str, Any]:
    found = {}
    with suppress(*UNREADABLE):
        stored = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        for field in msgspec.structs.fields(Record):
            with suppress(KeyError, *UNREADABLE):
                found[field.name] = msgspec.json.decode(stored[field.encode_name], type=field.type)
    return found


def _running_attempt(directory: ContainerDirectory) -> StartMark | None:
    """A supervisor says hello with its pid, and its first child is the container's init."""
    with suppress(Error, OSError, KeyError, *UNREADABLE), directory.connect() as connection:
        connection.settimeout(1)
        pid = msgspec.json.decode(connection.recv(4096))["pid"]
        if init := open_eldest_child(pid):
            os.close(init[1])
            return StartMark(supervisor=identify(pid), init=identify(init[0]), started=time.time())
    return None
