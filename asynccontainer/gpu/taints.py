"""Which GPUs are faulty or drained, and which events make one faulty. No I/O."""

import time
from collections.abc import Mapping
from typing import Any

from asynccontainer.gpu.devices import Device
from asynccontainer.gpu.health.monitor import HealthReport
from asynccontainer.gpu.leases.records import Taint, TaintKey

# They end one program, and the GPU needs no reset: RESTART_APP in NVIDIA's Xid catalog, less the
# memory error 94, and those that NVIDIA's device plugin passes over.
_APPLICATION_XIDS = frozenset(
    {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 45, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80}
    | {82, 83, 84, 85, 86, 88, 89, *range(96, 106), 109, *range(126, 136), 139}
)
# Notices after which the GPU goes on working: IGNORE in the catalog.
_HARMLESS_XIDS = frozenset(
    {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 157, 160, 161}
)
_MEANINGS = {
    48: "double-bit ECC error",
    64: "memory could not be remapped",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "its firmware does not answer",
    120: "firmware error",
}


def fault_in(report: HealthReport) -> str | None:
    if report.xid is not None and report.xid not in _APPLICATION_XIDS | _HARMLESS_XIDS:
        meaning = _MEANINGS.get(report.xid)
        return f"Xid {report.xid}: {meaning}" if meaning else f"Xid {report.xid}"
    if report.double_bit:
        return _MEANINGS[48]
    return "GPU is lost" if report.lost else None


def whole(device: Device) -> str:
    """The UUID of the GPU that it is, or is a slice of."""
    return device.mig.parent if device.mig else device.uuid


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
        # What the lease directory should hold for this user.
        self.of_user: dict[TaintKey, Taint] = {}
        self._of_root: dict[TaintKey, Taint] = {}
        for kind, own in self._own.items():
            stamps = self._stamps.get(kind, {})
            for uuid in own.keys() | stamps.keys():
                cause = "drained" if kind == "drain" and uuid in own else own.get(uuid)
                self.of_user[TaintKey(uuid, kind)] = Taint(cause, stamps.get(uuid, 0))

    def fault(self, *uuids: str) -> str | None:
        return _cause(self.of_user, "fault", uuids) or _cause(self._of_root, "fault", uuids)

    def witnessed_fault(self, *uuids: str) -> str | None:
        """A fault that this engine saw. Another's may be older than the GPU's present holders."""
        return next(filter(None, map(self._own["fault"].get, uuids)), None)

    def is_drained(self, *uuids: str) -> bool:
        return any(_cause(taints, "drain", uuids) for taints in (self.of_user, self._of_root))

    def is_roots(self, *uuids: str) -> bool:
        """Whether root has tainted one of these, and this engine is not root's."""
        return any(_cause(self._of_root, kind, uuids) for kind in self._own)

    def covers(self, uuid: str) -> bool:
        return bool(self.fault(uuid)) or self.is_drained(uuid)

    def add_fault(self, uuid: str, fault: str) -> bool:
        """True if that is news. The first Xid stands, since later ones mostly follow from it."""
        known = self.witnessed_fault(uuid)
        if known and (known.startswith("Xid") or not fault.startswith("Xid")):
            return False
        self._own["fault"][uuid] = fault
        self._stamp(TaintKey(uuid, "fault"), fault)
        return True

    def drain(self, uuid: str) -> None:
        self._own["drain"][uuid] = True
        self._stamp(TaintKey(uuid, "drain"), "drained")

    def clear(self, uuid: str) -> None:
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
