"""Keeping an exec's overrun of memory from ending its container.

Under a memory cap, an exec's processes have an OOM score that makes the kernel kill them first.
The container must then not be blamed for those kills:

- On cgroup v1, execs run in a child of the memory cgroup, which counts its own kills.
- On v2, a cgroup with processes can have no such child. While execs run, the supervisor turns
  `memory.oom.group` off, judges each kill, and keeps the tally in an attribute of the cgroup.
"""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from asynccontainer.linux import cgroups
from asynccontainer.linux.process import stat_fields

if TYPE_CHECKING:
    from asynccontainer.runtime.loop import Loop
    from asynccontainer.runtime.plan import LaunchPlan

# It outweighs all but a process whose resident size passes the cap, as shared libraries can make
# it do.
EXEC_SCORE = 998
# When the members' pool runs out, the largest member's mark must outweigh any other member's exec.
MEMBERS_EXEC_SCORE = 500
_EXEC_CGROUP = "exec"
_TALLY = "user.asynccontainer.exec_oom_kills"
_PF_EXITING = 0x4


class Tally(NamedTuple):
    """A v2 cgroup's OOM kills that were execs', and while execs run, how many have been judged."""

    of_execs: int = 0
    judged: int | None = None

    @classmethod
    def read(cls, directory: str) -> Tally:
        """The tally of the cgroup with that directory."""
        try:
            return cls(*map(int, os.getxattr(directory, _TALLY).split()))
        except OSError:  # It has had no exec.
            return cls()

    def write(self, directory: str) -> None:
        """Store it with the cgroup, where any engine finds it."""
        os.setxattr(directory, _TALLY, b" ".join(b"%d" % each for each in self if each is not None))


class Watched:
    """An exec, with the counts of kills at its start. `pid` is its command's, once that runs."""

    def __init__(self, of_execs: int, in_all: int, is_alone: bool) -> None:
        self.of_execs = of_execs
        self.in_all = in_all
        self.is_alone = is_alone
        self.pid: int | None = None


class OomKills:
    """The supervisor's account of which OOM kills in a container were its execs'."""

    def __init__(self, loop: Loop, plan: LaunchPlan) -> None:
        self._loop = loop
        self._plan = plan
        self._running: set[Watched] = set()
        self._tally = Tally()
        self._was_grouped = False
        self._events: tuple[select.epoll, int] | None = None

    @cached_property
    def _v1(self) -> str | None:
        return next((each for each in self._plan.cgroups_v1 if _has(each, "memory.stat")), None)

    @cached_property
    def _v2(self) -> str | None:
        directory = self._plan.cgroup_v2
        return directory if directory and _has(directory, "memory.stat") else None

    def is_capped(self) -> bool:
        """Whether the container has a memory cap of its own, so that execs get `EXEC_SCORE`."""
        if self._v1:
            return int(cgroups.read(self._v1, "memory.limit_in_bytes")) < 1 << 62
        return bool(self._v2 and cgroups.read(self._v2, "memory.max").strip() != "max")

    def cgroups_v1(self) -> Sequence[str]:
        """The v1 cgroups that an exec joins."""
        if self._v1:
            os.makedirs(f"{self._v1}/{_EXEC_CGROUP}", 0o755, exist_ok=True)
        own = self._plan.cgroups_v1
        return [f"{each}/{_EXEC_CGROUP}" if each == self._v1 else each for each in own]

    def begin(self) -> Watched:
        """Note that an exec starts."""
        watched = Watched(*self._count(), is_alone=not self._running)
        if self._v2 and not self._running:
            with suppress(OSError):  # Then every kill counts as the container's.
                self._start_judging(self._v2, watched.in_all)
        for other in self._running:
            other.is_alone = False
        self._running.add(watched)
        return watched

    def end(self, watched: Watched, wait_status: int | None, is_killed: bool) -> bool:
        """Note an exec's end, and say whether memory ended it. `is_killed` means by request."""
        self._running.remove(watched)
        code = None if wait_status is None else _shell_code(wait_status)
        of_execs, in_all = self._count()
        with suppress(OSError):  # The cgroup has gone.
            if self._v2 and self._tally.judged is not None:
                self._judge_end(self._v2, in_all, None if is_killed else wait_status)
            if is_killed:
                return False
            if code is None:  # Its reaper went too, as when the whole container ends.
                return in_all > watched.in_all
            is_only_suspect = watched.is_alone and (bool(self._v1) or self.is_capped())
            return of_execs > watched.of_execs and (code == 128 + signal.SIGKILL or is_only_suspect)
        return False

    def _count(self) -> tuple[int, int]:
        """The kills that may have been execs', and all kills."""
        if self._v1:
            of_execs = _kills(f"{self._v1}/{_EXEC_CGROUP}", "memory.oom_control")
            return of_execs, of_execs + _kills(self._v1, "memory.oom_control")
        in_all = _kills(self._v2, "memory.events") if self._v2 else 0
        return in_all, in_all

    def _start_judging(self, directory: str, kills: int) -> None:
        if not self._events:
            # The file is always readable, and says by POLLPRI that it has changed.
            changes, file = select.epoll(), os.open(f"{directory}/memory.events", os.O_RDONLY)
            changes.register(file, select.EPOLLPRI)
            self._events = changes, file
        self._record(directory, Tally(self._tally.of_execs, kills))
        self._loop.on(self._events[0].fileno(), self._judge_running)
        self._was_grouped = cgroups.read(directory, "memory.oom.group").strip() == "1"
        if self._was_grouped:
            cgroups.write(directory, "memory.oom.group", 0)

    def _judge_running(self) -> None:
        """While a command with `EXEC_SCORE` is unharmed, a victim is its child, if it had any."""
        assert self._v2
        assert self._events
        of_execs, judged = self._tally
        try:
            kills = cgroups.counters(os.pread(self._events[1], 4096, 0).decode())["oom_kill"]
            if judged is None or kills == judged:
                return
            unharmed = [each.pid for each in self._running if each.pid and _is_unharmed(each.pid)]
            if self.is_capped() and any(map(_has_had_children, unharmed)):
                self._record(self._v2, Tally(of_execs + kills - judged, kills))
            elif len(unharmed) == len(self._running):
                self._record(self._v2, Tally(of_execs, kills))
        except OSError:  # The cgroup has gone.
            self._loop.forget(self._events[0].fileno())

    def _judge_end(self, directory: str, kills: int, wait_status: int | None) -> None:
        assert self._events
        of_execs, judged = self._tally
        assert judged is not None
        own = 0
        if wait_status == signal.SIGKILL:  # Any kill after the command's may be the container's.
            own = min(1, kills - judged)
        elif wait_status is not None and self.is_capped():
            own = kills - judged
        self._record(directory, Tally(of_execs + own, judged + own if self._running else None))
        if self._running:
            self._judge_running()
            return
        self._loop.forget(self._events[0].fileno())
        if self._was_grouped:
            cgroups.write(directory, "memory.oom.group", 1)

    def _record(self, directory: str, tally: Tally) -> None:
        tally.write(directory)
        self._tally = tally


@contextmanager
def exec_score(score_file: int | None, score: int) -> Iterator[None]:
    """A block in which our children inherit that OOM score, given our open `oom_score_adj`."""
    if score_file is None:
        yield
        return
    usual = int(os.pread(score_file, 16, 0))
    os.write(score_file, b"%d" % max(usual, score))
    try:
        yield
    finally:
        with suppress(PermissionError):  # Root has set a floor meanwhile.
            os.write(score_file, b"%d" % usual)


def reset_score(pid: int) -> None:
    """Give a reaper our own OOM score again, so that it outlives its command and reports it."""
    with suppress(OSError):
        cgroups.write(f"/proc/{pid}", "oom_score_adj", cgroups.read("/proc/self", "oom_score_adj"))


def _has(directory: str, name: str) -> bool:
    return os.path.exists(f"{directory}/{name}")


def _kills(directory: str, name: str) -> int:
    with suppress(OSError):
        return cgroups.counters(cgroups.read(directory, name)).get("oom_kill", 0)
    return 0


def _shell_code(wait_status: int) -> int:
    if os.WIFSIGNALED(wait_status):
        return 128 + os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


def _is_unharmed(pid: int) -> bool:
    """Whether the process runs, and has had no SIGKILL."""
    with suppress(OSError, IndexError):
        status = cgroups.read(f"/proc/{pid}", "status")
        pending = int(status.partition("\nShdPnd:")[2].split()[0], 16)
        return not (pending >> signal.SIGKILL - 1 & 1 or int(stat_fields(pid)[6]) & _PF_EXITING)
    return False


def _has_had_children(pid: int) -> bool:
    with suppress(OSError, IndexError):
        # The second is the count of page faults of the children that it has reaped.
        return bool(cgroups.read(f"/proc/{pid}/task/{pid}", "children") or int(stat_fields(pid)[8]))
    return True  # It has just ended, as a shell does once its child is killed.
