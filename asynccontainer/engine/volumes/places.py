"""Which directories hold a user's volumes."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from asynccontainer.auth.principal import ROOT, Member, Principal, uid_of
from asynccontainer.engine.volumes.store import existing_stores, open_store
from asynccontainer.errors import SettingsError
from asynccontainer.settings.places import STATED_STATE_DIR, lasting_dir, usual_state_dir

_MOST_REMEMBERED = 16
_CLOSED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


def named_stores(
    principal: Principal, environment: Mapping[str, str], state_dir: Path
) -> list[str]:
    """Where a caller's named volumes lie, the preferred store first. Call it with their rights.

    They must outlast a batch job's state directory, and a host's cleaning of /var/tmp.
    """
    if principal is ROOT and (STATED_STATE_DIR in environment or not environment):
        return [f"{state_dir}/volumes"]
    uid = uid_of(principal)
    directories = [lasting_dir(uid, environment)]
    with suppress(SettingsError):
        directories.append(usual_state_dir(uid, environment))
    return [f"{each}/volumes" for each in dict.fromkeys(directories) if os.path.isabs(each)]


def store_for(name: str, stores: list[str]) -> str:
    """The store that has this volume, or else the first that could take it, which is made."""
    for store in existing_stores(stores):
        if store.has(name):
            return store.path
    for path in stores:
        try:
            with open_store(path, create=True):
                return path
        except OSError as error:
            if error.errno not in _CLOSED or path == stores[-1]:
                raise
    raise SettingsError("this user has no home directory for volumes; set XDG_STATE_HOME")


class Owner(msgspec.Struct, kw_only=True):
    """A user who has had volumes of this engine, and the stores of their named ones."""

    member: Member | None = None
    stores: list[str] = []


@dataclass(frozen=True)
class OwnerDirectories:
    """The engine's directory for each user: their anonymous volumes, and where the others lie."""

    path: Path

    def anonymous_store(self, principal: Principal) -> str:
        """The store of that user's anonymous volumes. It is opened with the engine's rights."""
        return f"{self.path}/{uid_of(principal)}/anonymous"

    def remember(self, principal: Principal, store: str | None = None) -> None:
        """Note a user, and a store of their named volumes."""
        file = self.path / str(uid_of(principal)) / "owner.json"
        known = _read(file)
        stores = [*dict.fromkeys([*(known.stores if known else ()), *filter(None, [store])])]
        member = principal if isinstance(principal, Member) else None
        if (owner := Owner(member=member, stores=stores[-_MOST_REMEMBERED:])) != known:
            for directory in (self.path, file.parent):
                directory.mkdir(0o700, exist_ok=True)
            with open_store(str(file.parent)):  # For its lock.
                file.with_suffix(".new").write_bytes(msgspec.json.encode(owner))
                file.with_suffix(".new").rename(file)

    def owners(self) -> Iterator[Owner]:
        """Every user who has been noted."""
        return filter(None, map(_read, self.path.glob("*/owner.json")))


def _read(file: Path) -> Owner | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Owner)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None
