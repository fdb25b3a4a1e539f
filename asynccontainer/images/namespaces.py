"""Image namespaces: each user's part of the store. Only the unpacked layers are common to all."""

from collections.abc import Container
from pathlib import Path

import anyio

from asynccontainer.auth.principal import ROOT, Member, Principal, Root
from asynccontainer.images.catalog import Catalog
from asynccontainer.images.pull import LayerFetches

# Each pull has a process, with buffers for up to a dozen layers. Users do not share these slots,
# since one whose server stalls would keep them.
_PULLS_AT_ONCE, _MEMBERS_PULLS_AT_ONCE = 4, 2
_CATALOG = "catalog"


class ImageNamespace:
    """One user's catalog, layer fetches and limit on pulls."""

    def __init__(self, store: Path, uid: int | Root) -> None:
        is_member = uid is not ROOT
        self.catalog = Catalog(store / (f"{_CATALOG}-{uid}" if is_member else _CATALOG))
        self.fetches = LayerFetches(proven=set() if is_member else None)
        # Held while an old image's config is read again, with the ids for which that was tried.
        self.rereading = anyio.Lock()
        self.reread: set[str] = set()
        self.slots = anyio.Semaphore(_MEMBERS_PULLS_AT_ONCE if is_member else _PULLS_AT_ONCE)


class ImageNamespaces:
    """Every user's image namespace."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._by_uid: dict[int | Root, ImageNamespace] = {ROOT: ImageNamespace(store, ROOT)}

    def load(self, layers: Container[str]) -> None:
        """Read every catalog, given the layers that are stored."""
        for directory in self._store.glob(f"{_CATALOG}-*"):
            if (uid := directory.name.removeprefix(f"{_CATALOG}-")).isdecimal():
                self._by_uid[int(uid)] = ImageNamespace(self._store, int(uid))
        for namespace in self._by_uid.values():
            namespace.catalog.load(layers)
            for image in namespace.catalog.images.values():
                namespace.fetches.prove(*image.layers)

    def remove_stale_files(self) -> None:
        """Remove what no catalog has loaded."""
        for namespace in self._by_uid.values():
            namespace.catalog.remove_stale_files()

    def of(self, principal: Principal) -> ImageNamespace:
        """The principal's own namespace, made at its first use."""
        uid = principal.uid if isinstance(principal, Member) else ROOT
        if uid not in self._by_uid:
            self._by_uid[uid] = ImageNamespace(self._store, uid)
        return self._by_uid[uid]

    def seen_by(self, principal: Principal) -> list[ImageNamespace]:
        """The namespaces that a principal may see, its own first. Root sees all."""
        if isinstance(principal, Member):
            return [self.of(principal)]
        return list(self._by_uid.values())
