"""One process for each container. It outlives the engine, and owns the logs, the timeout and the
exit record. It holds no policy, and opens no path of the state directory.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import resource
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from asynccontainer.linux import netns
from asynccontainer.linux.attributes import Title
from asynccontainer.linux.descriptors import allow_most_open_files, pidfd_open
from asynccontainer.linux.process import (
    has_ended,
    identify,
    open_eldest_child,
    send_signal,
)
from asynccontainer.runtime import exitfile, protocol
from asynccontainer.runtime.exec.nsenter import Handles, NsenterHelper
from asynccontainer.runtime.exec.session import ExecSession
from asynccontainer.runtime.init import main as init
from asynccontainer.runtime.init import member
from asynccontainer.runtime.logfile import LogWriter
from asynccontainer.runtime.loop import Loop
from asynccontainer.runtime.planfile import read_supervisor_fields
from asynccontainer.runtime.protocol import Message
from asynccontainer.runtime.steps import Failure, step
from asynccontainer.runtime.supervisor import shim
from asynccontainer.runtime.supervisor.streams import Streams

TIMEOUT_GRACE = 10
_RETELL_SECONDS = 0.25


def main(engine: protocol.End, title: Title, namespaces: list[str] | None) -> None:
    """With the plan's `namespaces`, init is forked before the order comes."""
    os.setsid()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # The enums of `signal` cost ten pages.
    title.set("spare")
    protocol.send(engine, "hello", version=protocol.VERSION, pid=os.getpid())
    early = None
    if namespaces is not None:
        with suppress(Failure):  # It is tried again, when there is a record to say why in.
            early = init.fork(namespaces, None, title)
    if order := protocol.receive(engine, protocol.MAX_DESCRIPTORS):
        title.set("supervisor", order["id"])
        SupervisorProcess(engine, order, title).run(early)
    elif early:
        early[1].close()
        os.waitpid(early[0], 0)


class SupervisorProcess:
    def __init__(self, engine: protocol.End, order: Message, title: Title) -> None:
        self.order = order
        self.title = title
        self.files: dict[str, int] = dict(zip(order["names"], order["descriptors"], strict=True))
        self.log = LogWriter(self.files["log"], order["log_limit"])
        self.listener = protocol.End(fileno=self.files["listener"])
        self.engine: protocol.End | None = None
        self.record = exitfile.ExitRecord(
            released=False,
            failure=None,
            exec_error=None,
            code=None,
            signal=None,
            stop_reason=None,
            finished=0,
            log_size=0,
            lost_output=0,
            snapshots={},
        )
        self.loop = Loop()
        self.streams = Streams(self.loop, self.log, self._report_output)
        self.execs: set[ExecSession] = set()
        self.snapshots: dict[str, int] = {}
        self.started = False
        self.is_over = False
        self.told_write_error = 0
        self.watched_offset: int | None = None
        self._connect(engine)

    def run(self, early: tuple[int, protocol.End] | None) -> None:
        try:
            self._start_init(early)
        except Failure as failure:
            self._note_failure(failure.as_fields())
        else:
            self._collect(self.loop.run_until_ended(self.pid, self.pidfd))
        self.record["finished"] = time.time()
        self.record["clock"] = self.record["finished"] - time.clock_gettime(time.CLOCK_BOOTTIME)
        if not self.streams.is_flushed:
            self._write_record(sync=True)  # A reboot during the wait must not lose the exit code.
            self.loop.run_until(lambda: self.streams.is_flushed)
        self.log.give_back_room()
        self._write_record(sync=self.engine is None)  # Otherwise the engine commits it.

    def _write_record(self, sync: bool) -> None:
        self.record["log_size"] = self.log.file_size
        self.record["lost_output"] = self.streams.missing
        exitfile.write(self.files["exit"], self.record)
        if sync:
            os.fsync(self.files["exit"])

    def _start_init(self, early: tuple[int, protocol.End] | None) -> None:
        order, files = self.order, self.files
        with step("read the plan"):
            self.plan = plan = read_supervisor_fields(files["plan"], order["brief"])
            pipes = self.streams.open_pipes(bool(plan.has_input and not plan.terminal))
            self.log.is_members = bool(plan.id_map)
            self.streams.hold(order)
        if plan.shim:
            self._start_stand_in(plan.shim, pipes)
            return
        users = member.make_namespace(plan.id_map.uids, plan.id_map.gids) if plan.id_map else 0
        if early and os.waitpid(early[0], os.WNOHANG)[0]:  # It was killed while it waited.
            early = None
        self.pid, self.init = early or init.fork(plan.namespaces, plan.cgroup_v2, self.title)
        self.pidfd = pidfd_open(self.pid)
        handles = Handles(self.pid, self.pidfd, users, files["plan"], order["brief"])
        self.porters: NsenterHelper | shim.Ushers = NsenterHelper(self.loop, handles, self.title)
        given = {name: files.pop(name) for name in order["names"] if name.startswith("mount ")}
        given |= {str(number): pipe for number, pipe in pipes.items()}
        passed = given | {"plan": files["plan"]} | ({"users": users} if users else {})
        fields = {name: order[name] for name in ("brief", "folder", "volatile")}
        if not protocol.send(self.init, "build", [*passed.values()], names=[*passed], **fields):
            self._kill()
        for descriptor in given.values():
            os.close(descriptor)
        self._listen()

    def _start_stand_in(self, order: Mapping[str, Any], pipes: dict[int, int]) -> None:
        terminal = self.plan.terminal
        streams = {"terminal": terminal, "has_input": bool(self.plan.has_input or terminal)}
        with step("start the container's stand-in"):
            self.init, line = protocol.light_pair()
            self.pid = shim.start({**order, **streams}, "init", pipes, line.fileno())
            line.close()
        self.pidfd = pidfd_open(self.pid)
        self.porters = shim.Ushers(self.loop, order)
        for pipe in pipes.values():
            os.close(pipe)
        self._listen()

    def _listen(self) -> None:
        self.loop.on(self.init.fileno(), self._hear_init)
        self.loop.on(self.listener.fileno(), self._accept)
        for name in self.files.keys() & {"caller", "step"}:
            self.loop.on(self.files[name], self._caller_ended)
        self.init.setblocking(False)

    def _collect(self, wait_status: int) -> None:
        """Init has ended, which the kernel reports after every other process inside."""
        with suppress(BlockingIOError):
            while self._hear_init():
                pass
        self.is_over = True
        self.porters.dismiss()
        self.streams.drain()
        for each in list(self.execs):
            each.finish()
        if self.record["code"] is None and self.record["signal"] is None:
            self._note_exit(wait_status)  # Init was killed, and the command with it.
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        if not self.plan.shim:
            blocks = {"io_read": used.ru_inblock, "io_written": used.ru_oublock}
            self.record["io"] = {name: count * 512 for name, count in blocks.items()}
        if (counters := self.snapshots.get(netns.COUNTERS)) is not None:
            with suppress(OSError):
                self.record["io"] |= netns.read_traffic(os.pread(counters, 65536, 0))
        if self.record["code"] != 0:
            for name, file in self.snapshots.items():
                with suppress(OSError):
                    self.record["snapshots"][name] = os.read(file, 4096).decode(errors="replace")

    def _note_failure(self, failure: Message) -> None:
        self.record["failure"], self.record["exec_error"] = failure["text"], failure["exec_error"]
        self.record["errno"] = failure.get("errno")
        self.record["is_hosts"] = failure.get("is_hosts", False)

    def _note_exit(self, wait_status: int) -> None:
        if os.WIFSIGNALED(wait_status):
            self.record["signal"] = os.WTERMSIG(wait_status)
        else:
            self.record["code"] = os.WEXITSTATUS(wait_status)

    def _report_output(self) -> None:
        if self.watched_offset is not None and self.log.size > self.watched_offset:
            self.watched_offset = None
            self._tell("output")
        if self.streams.write_error != self.told_write_error:
            self._report_write_error()

    def _report_write_error(self) -> None:
        if self._tell("blocked", errno=self.streams.write_error):
            self.told_write_error = self.streams.write_error
        elif self.engine:
            self.loop.later(_RETELL_SECONDS, self._report_output)

    def _hear_init(self) -> bool:
        if self.started:
            # All that is left is the wait status. A container that may trace its init can forge it.
            if wait_status := protocol.receive_bytes(self.init, 2):
                self._note_exit(int.from_bytes(wait_status, "little"))
            self.loop.forget(self.init.fileno())
            return False
        match protocol.receive(self.init, 1):
            case None:
                self.loop.forget(self.init.fileno())
                return False
            case {"kind": "parked", "descriptors": masters}:
                for master in masters:
                    self.streams.take_terminal(master)
                for name in self.plan.snapshots:
                    with suppress(OSError):
                        self.snapshots[name] = os.open(f"/proc/{self.pid}/{name}", os.O_RDONLY)
                with suppress(ProcessLookupError):
                    self._tell("parked", pid=self.pid, start_ticks=identify(self.pid).start_ticks)
            case {"kind": "failed", "text": _, "exec_error": _} as failure:
                self._note_failure(failure)
            case {"kind": "started", "descriptors": pidfds}:
                self.started = True
                self._tell("started")
                if self.plan.shim:
                    self._read_ahead_after(pidfds)
        return True

    def _read_ahead_after(self, pidfds: list[int]) -> None:
        """Docker finishes with an ended container only once its client has taken the output."""

        def read_ahead() -> None:
            for pidfd in pidfds:
                self.loop.forget(pidfd)
            self.streams.read_ahead()

        for pidfd in pidfds:
            self.loop.on(pidfd, read_ahead)
        if not pidfds:
            read_ahead()

    def _tell(self, kind: str, **fields: int) -> bool:
        return self.engine is not None and protocol.send(self.engine, kind, (), **fields)

    def _connect(self, engine: protocol.End) -> None:
        engine.setblocking(False)
        self.engine = engine
        self.loop.on(engine.fileno(), self._hear_engine)

    def _accept(self) -> None:
        with socket.socket(fileno=os.dup(self.listener.fileno())) as listener:
            engine, _ = listener.accept()
        if self.engine:  # One engine holds the state directory, so the last has gone.
            with suppress(BlockingIOError):
                while self.engine:
                    self._hear_engine()
            self._disconnect()
        self._connect(engine)
        self._tell(
            "hello",
            version=protocol.VERSION,
            pid=os.getpid(),
            log_size=self.log.file_size,
            log_end=self.log.size,
        )
        self.told_write_error = 0
        self._report_output()
        if self.started:
            self._tell("started")

    def _disconnect(self) -> None:
        if self.engine:
            self.loop.forget(self.engine.fileno())
            self.engine.close()
            self.engine = None
            self.streams.loosen()
        if not self.record["released"]:
            self._signal(signal.SIGKILL)

    def _hear_engine(self) -> None:
        assert self.engine
        match protocol.receive(self.engine, 2):
            case None:
                self._disconnect()
            case {"kind": "start"} if not self.record["released"]:
                self.record["released"] = True
                protocol.send(self.init, "start")
                if self.order["timeout"] is not None:
                    self.loop.later(self.order["timeout"], self._time_out)
                self._show_life()
            case {"kind": "signal", "number": number, "group": True} if not self.plan.shim:
                if not self._signal_command(number, to_group=True):
                    self._signal(number)
            case {"kind": "signal", "number": number}:
                self._signal(number)
            case {"kind": "stop", "grace": grace, "reason": reason}:
                self._stop(grace, reason)
            case {"kind": "watch", "offset": offset}:
                self.watched_offset = offset
                self._report_output()
            case {"kind": "hold", "held": _, "firm": _} as order:
                self.streams.hold(order)
            case {"kind": "exec", "descriptors": [client, request]} as order if not self.is_over:
                allow_most_open_files()  # Each exec takes several.
                new = ExecSession(self.loop, socket.socket(fileno=client), self.execs)
                new.start(self.porters, order, request)
            case {"kind": "input", "descriptors": [client], "once": once}:
                with socket.socket(fileno=client) as line:
                    self.streams.hand_out_input(line, once)
            case {"descriptors": unwanted}:
                for descriptor in unwanted:
                    os.close(descriptor)

    def _show_life(self) -> None:
        """If no exit record is ever written, the file's time says roughly when it ended."""
        if seconds := self.order.get("heartbeat"):
            with suppress(OSError):
                os.utime(self.files["exit"])
            self.loop.later(seconds, self._show_life)

    def _time_out(self) -> None:
        grace = self.plan.stop_grace
        self._stop(TIMEOUT_GRACE if grace is None else grace, "timeout")

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _caller_ended(self) -> None:
        for name in self.files.keys() & {"caller", "step"}:
            self.loop.forget(self.files[name])
        self._stop(0, "stopped")

    def _stop(self, grace: float, reason: str) -> None:
        ended = self.record["code"] is not None or self.record["signal"] is not None
        if ended or has_ended(self.pidfd):
            self.loop.later(grace, self.streams.stop_waiting)
            return
        self.record["stop_reason"] = self.record["stop_reason"] or reason
        if grace <= 0 or not self.record["released"]:
            self._signal(signal.SIGKILL)
            return
        self._signal(self.plan.stop_signal or signal.SIGTERM)
        self.loop.later(grace, self._kill)

    def _signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.streams.stop_waiting()
        if self.plan.shim and self.record["released"]:  # Killing it would end nothing else.
            protocol.send(self.init, "signal", number=number)
        elif number == signal.SIGKILL:
            send_signal(self.pidfd, signal.SIGKILL)
        elif not self._signal_command(number) and number != signal.SIGSTOP:
            send_signal(self.pidfd, number)

    def _signal_command(self, number: int, to_group: bool = False) -> bool:
        """Init could pass on no SIGSTOP, nor (without CAP_KILL) anything to another user."""
        found = open_eldest_child(self.pid) if self.started and not has_ended(self.pidfd) else None
        if found:
            if to_group:
                with suppress(OSError):  # The command leads a session, so it stays in its group.
                    os.killpg(found[0], number)
            else:
                send_signal(found[1], number)
            os.close(found[1])
        return bool(found)
