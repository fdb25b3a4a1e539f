"""A delegated systemd scope, in which containers outlive the service or login that began them."""

import fcntl
import logging
import os
import pwd
import subprocess
import sys
import time
import zlib

import anyio.to_thread

from asynccontainer.errors import Error
from asynccontainer.isolators.base import Host
from asynccontainer.isolators.cgroups.delegation import LEAF
from asynccontainer.isolators.cgroups.units import UnitPlacement, find_placement, first_limit
from asynccontainer.linux import cgroups
from asynccontainer.settings import batch

_SYSTEM_BUS = "/run/dbus/system_bus_socket"
# Less than a hook's deadline, so that a silent systemd does not keep the engine from starting.
_ANSWER_SECONDS = 25

_log = logging.getLogger(__name__)


class Scope:
    """An engine's systemd scope, which is started when a process first moves in."""

    def __init__(self, host: Host) -> None:
        self._engine_id = host.engine_id
        self._has_parent = (host.settings.cgroup_parent or "").startswith("/")
        self._uid = os.geteuid()
        self._bus = f"/run/user/{self._uid}/bus" if self._uid else _SYSTEM_BUS
        self.is_used = False
        # The engine's unit, if containers stay in it though systemd has not delegated it.
        self._undelegated: str | None = None

    async def move_in(self, pid: int) -> bool:
        """Move a process of ours there, if the engine's place calls for a scope. True if so."""
        # Without a cgroup plugin, a batch job is in its node daemon's unit, like any service.
        if batch.in_batch_job():
            return False
        if not os.path.isdir("/run/systemd/system") or not os.path.exists(self._bus):
            return False
        hierarchies = cgroups.find_hierarchies()
        if placement := find_placement(hierarchies, self._uid):
            v2 = hierarchies[0].top if [each.version for each in hierarchies] == [2] else None
            try:
                return await anyio.to_thread.run_sync(
                    self._move_in, pid, placement, v2, abandon_on_cancel=True
                )
            except Error as error:
                _log.warning("containers will end with %s; no scope: %s", placement.unit, error)
        return False

    def check_may_limit(self, field: str) -> None:
        """Refuse a limit beneath an undelegated unit, whose controllers systemd would take back."""
        if self._undelegated and not self._has_parent:
            raise Error(
                f"cannot enforce resources.{field} beneath {self._undelegated}, which has limits "
                "of its own and is not delegated\n"
                "Give that unit Delegate=yes, or move its limits to its slice."
            )

    def _move_in(self, pid: int, placement: UnitPlacement, v2_top: str | None) -> bool:
        from asynccontainer.isolators.cgroups import systemd

        deadline = time.monotonic() + _ANSWER_SECONDS
        ends_with_login = bool(self._uid) and not _lingers(self._uid)
        # On v1 a user gains no limits from a scope, and would lose the containers at logout.
        if (ends_with_login and not v2_top) or self._must_stay(placement, deadline):
            return False
        # An engine in another slice must not shelter under this one's limits.
        name = f"asynccontainer-{self._engine_id}.{_digest(placement.slice)}.scope"
        properties: list[object] = [
            ("Description", ("s", "asynccontainer's containers")),
            # This also makes OOMPolicy `continue`, on those versions where scopes have one.
            ("Delegate", ("b", True)),
            ("TasksMax", ("t", 2**64 - 1)),
            ("CollectMode", ("s", "inactive-or-failed")),
            *([("Slice", ("s", placement.slice))] if placement.slice else []),
        ]
        if placement.unit.endswith(".service"):
            # At shutdown the agent stops first, or it would start queued work on the freed GPUs.
            properties.append(("Before", ("as", [placement.unit])))
        with systemd.connect(self._bus, deadline) as manager:
            manager.open_scope(name, pid, properties)
            if v2_top:
                directory = v2_top + manager.get(name, "ControlGroup")[0]
                os.makedirs(f"{directory}/{LEAF}", exist_ok=True)
                if ends_with_login and placement.unit.startswith("session-"):
                    _keep_login_open(directory)
            manager.attach(name, f"/{LEAF}" if v2_top else "", pid)
        self.is_used = True
        return True

    def _must_stay(self, placement: UnitPlacement, deadline: float) -> bool:
        from asynccontainer.isolators.cgroups import systemd

        limit = first_limit(placement.left)
        if placement.manager not in (None, f"user@{self._uid}.service"):
            return bool(limit)  # Another user's manager is not ours to ask.
        is_service = placement.unit.endswith(".service")
        with systemd.connect(self._bus if placement.manager else _SYSTEM_BUS, deadline) as manager:
            is_delegated, tasks, policy, devices, addresses = manager.get(
                placement.unit,
                "Delegate",
                "TasksMax",
                "DevicePolicy",
                "DeviceAllow",
                "IPAddressDeny",
            )
            is_main = is_service and manager.get(placement.unit, "MainPID") == [os.getpid()]
            if tasks < manager.default_tasks_max():
                limit = "TasksMax"
        if policy != "auto" or devices or addresses:
            limit = "IPAddressDeny" if addresses else "DevicePolicy"
        if limit:
            self._undelegated = None if is_delegated else placement.unit
            if is_main:
                _log.warning("containers will end with %s, to stay under %s", placement.unit, limit)
            return True
        # A delegated scope is a container's or was made for us. Another program's delegated
        # service is left only for want of a cgroup without processes.
        return bool(is_delegated) and not is_main and (self._has_parent or not is_service)


def _digest(slice_name: str | None) -> str:
    return f"{zlib.crc32((slice_name or 'app.slice').encode()):08x}"


# Unless a user lingers, logind stops the user's manager, and the scope with it, once no login has a
# process left. This program is that process. Its standard input is the scope's cgroup.events.
_PROGRAM = """\
# asynccontainer: keeps this login open while its containers run
import os, select
if not os.fork():
    changes = select.poll()
    changes.register(0, select.POLLPRI)
    while b"populated 1" in os.pread(0, 4096, 0):
        changes.poll()
"""


def _lingers(uid: int) -> bool:
    try:
        return os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(uid).pw_name}")
    except KeyError:
        return False


def _keep_login_open(directory: str) -> None:
    with open(f"{directory}/cgroup.events", "rb") as events:
        try:
            fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # An earlier engine's process still keeps it open.
            return
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            stdin=events,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
