"""Taints: which GPUs are faulty or drained. No I/O."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

_TAINT_NAME = re.compile(r"([\w-]+)\.(drain|fault)\.[0-9]+\.mark", re.ASCII)


class TaintKey(NamedTuple):
    """What a taint is about. `kind` is "drain" or "fault"."""

    uuid: str
    kind: str

    @classmethod
    def parse(cls, name: str) -> "TaintKey | None":
        """The key in a file's name, if that is a taint's."""
        match = _TAINT_NAME.fullmatch(name)
        return cls(*match.groups()) if match else None

    @property
    def name(self) -> str:
        """The name of this user's file for it."""
        return f"{self.uuid}.{self.kind}.{os.geteuid()}.mark"


class Taint(msgspec.Struct, frozen=True):
    """A drain or a fault. Of one user's taints for a key, the one with the highest `stamp` holds.

    A resumed GPU keeps a taint with no `cause`, since a missing file may have been cleaned away.
    """

    cause: str | None
    stamp: int


class Taints:
    """The drains and faults that bind an engine: its user's, from any engine, and root's.

    `state` keeps those that this engine made. A taint on a GPU covers its slices, also later ones.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self._own: dict[str, dict[str, Any]] = {
            "fault": state.setdefault("faults", {}),
            "drain": state.setdefault("drained", {}),
        }
        self._stamps: dict[str, dict[str, int]] = state.setdefault("stamps", {})
        # By UUID, the Xid behind this engine's fault, if it came from one.
        self._xids: dict[str, int | None] = state.setdefault("xids", {})
        # What the lease directory should hold for this user.
        self.of_user: dict[TaintKey, Taint] = {}
        self._of_root: dict[TaintKey, Taint] = {}
        for kind, own in self._own.items():
            stamps = self._stamps.get(kind, {})
            for uuid in own.keys() | stamps.keys():
                cause = "drained" if kind == "drain" and uuid in own else own.get(uuid)
                self.of_user[TaintKey(uuid, kind)] = Taint(cause, stamps.get(uuid, 0))

    def fault(self, *uuids: str) -> str | None:
        """The cause of the first fault among these devices."""
        return _cause(self.of_user, "fault", uuids) or _cause(self._of_root, "fault", uuids)

    def witnessed_fault(self, *uuids: str) -> str | None:
        """A fault that this engine saw. Another's may be older than the GPU's present holders."""
        return next(filter(None, map(self._own["fault"].get, uuids)), None)

    def is_drained(self, *uuids: str) -> bool:
        """Whether any of these devices is drained."""
        return any(_cause(taints, "drain", uuids) for taints in (self.of_user, self._of_root))

    def is_roots(self, *uuids: str) -> bool:
        """Whether root has tainted one of these, and this engine is not root's."""
        return any(_cause(self._of_root, kind, uuids) for kind in self._own)

    def is_tainted(self, uuid: str) -> bool:
        """Whether the device is faulty or drained."""
        return bool(self.fault(uuid)) or self.is_drained(uuid)

    def add_fault(self, uuid: str, fault: str, xid: int | None) -> bool:
        """Record a fault, and say whether it is news. The first Xid stands: others follow it."""
        if self.witnessed_fault(uuid) and (xid is None or self._xids.get(uuid) is not None):
            return False
        self._xids[uuid] = xid
        self._own["fault"][uuid] = fault
        self._stamp(TaintKey(uuid, "fault"), fault)
        return True

    def drain(self, uuid: str) -> None:
        """Take a device out of use."""
        self._own["drain"][uuid] = True
        self._stamp(TaintKey(uuid, "drain"), "drained")

    def clear(self, uuid: str) -> None:
        """Lift this user's taints from a device."""
        for kind, own in self._own.items():
            if _cause(self.of_user, kind, (uuid,)):
                own.pop(uuid, None)
                self._stamp(TaintKey(uuid, kind), None)

    def learn(self, key: TaintKey, taint: Taint, *, is_users: bool) -> bool:
        """Take in a taint from the lease directory, this user's or root's. True if it is news."""
        taints = self.of_user if is_users else self._of_root
        if key in taints and taints[key].stamp >= taint.stamp:
            return False
        taints[key] = taint
        if is_users and taint.cause is None and self._own[key.kind].pop(key.uuid, None):
            self._stamps.setdefault(key.kind, {})[key.uuid] = taint.stamp
        return True

    @property
    def roots_keys(self) -> set[TaintKey]:
        """The taints of root's that are in force."""
        return {key for key, taint in self._of_root.items() if taint.cause}

    def _stamp(self, key: TaintKey, cause: str | None) -> None:
        last = self.of_user.get(key)
        stamp = max(time.time_ns(), last.stamp + 1 if last else 0)  # The clock may step back.
        self.of_user[key] = Taint(cause, stamp)
        self._stamps.setdefault(key.kind, {})[key.uuid] = stamp


def _cause(taints: Mapping[TaintKey, Taint], kind: str, uuids: tuple[str, ...]) -> str | None:
    found = (taints.get(TaintKey(uuid, kind)) for uuid in uuids) if taints else ()
    return next((taint.cause for taint in found if taint and taint.cause), None)
