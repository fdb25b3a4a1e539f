"""What each user has of the image store. Only the unpacked layers are common to all."""

from collections.abc import Container
from pathlib import Path

import anyio

from asynccontainer.auth.principal import Member, Principal
from asynccontainer.images.catalog import Catalog
from asynccontainer.images.pull import LayerFetches

# Each has a process, with buffers for up to a dozen layers. Users do not share slots, since one
# whose server stalls would keep them.
_PULLS_AT_ONCE, _MEMBERS_PULLS_AT_ONCE = 4, 2
_CATALOG = "catalog"


class ImageNamespace:
    """`uid` is a member's, or None for the engine's own user."""

    def __init__(self, store: Path, uid: int | None) -> None:
        is_member = uid is not None
        self.catalog = Catalog(store / (f"{_CATALOG}-{uid}" if is_member else _CATALOG))
        self.fetches = LayerFetches(proven=set() if is_member else None)
        # Held while an old image's config is read again, with the ids for which that was tried.
        self.rereading = anyio.Lock()
        self.reread: set[str] = set()
        self.slots = anyio.Semaphore(_MEMBERS_PULLS_AT_ONCE if is_member else _PULLS_AT_ONCE)


class ImageNamespaces:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._by_uid: dict[int | None, ImageNamespace] = {None: ImageNamespace(store, None)}

    def load(self, layers: Container[str]) -> None:
        for directory in self._store.glob(f"{_CATALOG}-*"):
            if (uid := directory.name.removeprefix(f"{_CATALOG}-")).isdecimal():
                self._by_uid[int(uid)] = ImageNamespace(self._store, int(uid))
        for namespace in self._by_uid.values():
            namespace.catalog.load(layers)
            for image in namespace.catalog.images.values():
                namespace.fetches.prove(*image.layers)

    def remove_stale_files(self) -> None:
        for namespace in self._by_uid.values():
            namespace.catalog.remove_stale_files()

    def of(self, principal: Principal) -> ImageNamespace:
        uid = principal.uid if isinstance(principal, Member) else None
        if uid not in self._by_uid:
            self._by_uid[uid] = ImageNamespace(self._store, uid)
        return self._by_uid[uid]

    def seen_by(self, principal: Principal) -> list[ImageNamespace]:
        """Its own comes first. The engine's own user sees everybody's."""
        return (
            [self.of(principal)] if isinstance(principal, Member) else list(self._by_uid.values())
        )
