"""An exec's way into the container.

A porter joins the container and gives up all that a command will not have, but stays outside the
pid namespace, where nothing inside can see it. It forks a keeper for each exec. Since entering is
half of an exec's cost, it stays a moment for the next.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from asynccontainer.linux import attributes, cgroups, namespaces
from asynccontainer.linux.attributes import Title
from asynccontainer.linux.credentials import own_ids
from asynccontainer.linux.paths import open_in_root
from asynccontainer.runtime import protocol
from asynccontainer.runtime.exec import reaper
from asynccontainer.runtime.init import command, member
from asynccontainer.runtime.init.accounts import find_account
from asynccontainer.runtime.loop import Loop
from asynccontainer.runtime.planfile import read_plan
from asynccontainer.runtime.steps import Failure, step

if TYPE_CHECKING:
    from asynccontainer.runtime.plan import LaunchPlan

# It takes one of the container's pids, and has read its user's groups only once.
_STAY_SECONDS = 1


class Handles(NamedTuple):
    """Into a container: init's pid and pidfd, and a member's user namespace (or 0). Then the
    plan's file, and where the whole plan starts in it.
    """

    pid: int
    init: int
    user_namespace: int
    plan: int
    start: int


class NsenterHelper:
    """The supervisor's end."""

    def __init__(self, loop: Loop, handles: Handles, title: Title) -> None:
        self._loop = loop
        self._handles = handles
        self._title = title
        self._orders: socket.socket | None = None
        self._user: str | None = None

    @cached_property
    def _plan(self) -> LaunchPlan:
        return read_plan(self._handles.plan, self._handles.start)

    def send(self, user: str | None, line: int, request: int) -> None:
        """Have a keeper started, which reads the request from that file and answers on `line`."""
        user = user or self._plan.user
        if (
            self._orders
            and user == self._user
            and protocol.send(self._orders, "exec", [line, request])
        ):
            return
        self.dismiss()
        self._orders, theirs = protocol.pair()
        with theirs:
            protocol.send(self._orders, "exec", [line, request])
            self._user = user
            self._loop.later(_STAY_SECONDS, self.dismiss)
            self._fork(theirs, user)

    def count_oom_kills(self) -> int:
        """How many of the container's processes the kernel has killed for memory."""
        files = [(folder, "memory.oom_control") for folder in self._plan.cgroups_v1]
        if self._plan.cgroup_v2:
            files.append((self._plan.cgroup_v2, "memory.events"))
        for folder, name in files:
            with suppress(OSError):  # Only the memory controller's hierarchy has the file.
                return cgroups.counters(cgroups.read(folder, name)).get("oom_kill", 0)
        return 0

    def dismiss(self) -> None:
        """It first carries out the orders that it has."""
        self._loop.cancel(self.dismiss)
        if self._orders:
            self._orders.close()
            self._orders = None

    def _fork(self, orders: socket.socket, user: str | None) -> None:
        self._loop.reap_children()
        cgroup = os.open(self._plan.cgroup_v2, os.O_PATH) if self._plan.cgroup_v2 else None
        try:
            if namespaces.fork_into((), cgroup) == 0:
                try:
                    self._title.set("exec")
                    _serve(self._plan, user, self._handles, orders)
                finally:
                    os._exit(0)
        finally:
            if cgroup is not None:
                os.close(cgroup)


def _serve(plan: LaunchPlan, user: str | None, handles: Handles, orders: socket.socket) -> None:
    home, refusal = "", None
    try:
        with step("enter the container"):
            signal.pthread_sigmask(signal.SIG_BLOCK, command.ALL_SIGNALS)
            attributes.close_all_but(
                (0, 1, 2, orders.fileno(), handles.init, handles.user_namespace)
            )
            home = _join(plan, user, handles)
            attributes.close_all_but((orders.fileno(),))
            os.pipe(), os.dup(0)  # So that no descriptor of an order gets 0, 1 or 2.
    except Failure as failure:
        refusal = failure
    while order := protocol.receive(orders, 2):
        line_end, request = order["descriptors"]
        with socket.socket(fileno=line_end) as line:
            try:
                if refusal:
                    raise refusal
                with step("start a process in the container"):
                    _fork_keeper(plan, home, orders, line, request)
            except Failure as failure:
                protocol.send(line, "failed", text=str(failure), exec_error=None)
        os.close(request)


def _fork_keeper(
    plan: LaunchPlan, home: str, orders: socket.socket, line: socket.socket, request: int
) -> None:
    """It waits until we have said who it is, so that the supervisor can find its command."""
    named, naming = os.pipe()
    try:
        if (pid := namespaces.fork_sibling()) == 0:
            orders.close()
            os.close(naming)
            os.read(named, 1)
            reaper.main(plan, home, line, request)
        protocol.send(line, "forked", pid=pid)
    finally:
        os.close(named)
        os.close(naming)


def _join(plan: LaunchPlan, user: str | None, handles: Handles) -> str:
    """Give the user's home."""
    own_folder = os.open("/proc/self", os.O_PATH)
    command.join_cgroups(plan)
    # Init's may lie within the member's, and a member could not open it.
    inits_users = (
        os.open(f"/proc/{handles.pid}/ns/user", os.O_RDONLY) if plan.id_map else handles.init
    )
    namespaces.join(handles.init, {"mount", *plan.namespaces})
    if plan.id_map:
        member.raise_ceilings(plan.rlimits)
        member.become(plan.id_map, handles.user_namespace)
    root = os.open("/", os.O_PATH)
    with suppress(OSError):  # As the container's command did, though its user may lack the right.
        os.fchdir(open_in_root(root, plan.workdir or "/"))
    account = find_account(root, user)
    is_single = bool(plan.single_id) or not own_ids().has_user(1)
    if is_single and (account.uid or account.gid):
        if user == plan.user:
            namespaces.join(inits_users, ["user"])
        else:
            namespaces.enter_single_id(account.uid, account.gid, own_folder)
    command.drop_privileges(plan, account, (), is_single)
    return account.home
