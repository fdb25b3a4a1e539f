"""A site: one test's own state directory, lease directory and cgroups, and ways to use them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from asynccontainer.auth.principal import ROOT
from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.client.blocking import Client
from asynccontainer.engine.engine import open_engine
from asynccontainer.engine.service import LocalService
from asynccontainer.errors import Error, LaunchError
from asynccontainer.protocol.frames import new_id
from asynccontainer.settings import Settings, sources
from asynccontainer.spec import parse_spec
from asynccontainer.status import Result
from tests.support.agents import kill, watchdogs
from tests.support.users import Account

COMMAND = [sys.executable, "-m", "asynccontainer"]
ONLY_V2 = os.path.exists("/sys/fs/cgroup/cgroup.controllers")


def sh(script, **fields):
    return {"command": ["/bin/sh", "-c", script], **fields}


async def launch(engine, spec):
    """Its status once it runs, has to wait, or has ended."""
    status = await engine.submit(parse_spec(spec), id=new_id())
    return await engine.launched(status.id)


def init_of(status):
    """Given no pid, psutil would answer with the test's own process."""
    pid = status["pid"] if isinstance(status, dict) else status.pid
    assert pid, status
    return psutil.Process(pid)


async def output(engine, ref, stream="stdout"):
    """All of one stream, once the container has ended."""
    chunks = [chunk async for chunk in engine.logs(ref, follow=True)]
    return b"".join(chunk.data for chunk in chunks if chunk.stream == stream)


async def first_output(engine, ref):
    """Wait until the container has printed something."""
    chunks = engine.logs(ref, follow=True)
    try:
        return (await anext(chunks)).data
    finally:
        await chunks.aclose()


async def run(engine, spec):
    try:
        id = (await engine.submit(parse_spec(spec), id=new_id())).id
    except LaunchError as error:
        return Result(exit_code=None, stdout=b"", stderr=b"", status=error.status)
    status = await engine.wait(id)
    stdout, stderr = await output(engine, id), await output(engine, id, "stderr")
    await engine.remove(id)
    return Result(exit_code=status.exit_code, stdout=stdout, stderr=stderr, status=status)


class Site:
    def __init__(self, path, lease_dir=None):
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.state_dir = path / "state"
        self.cgroup = f"asynccontainer-test-{new_id()}"
        self._own_settings = {
            "state_dir": str(self.state_dir),
            "lease_dir": str(lease_dir or path / "leases"),
            # On v2, a cgroup that holds pytest's own shell can pass on no controller.
            "cgroup_parent": f"/{self.cgroup}" if ONLY_V2 else self.cgroup,
        }
        if not self._is_roots():
            del self._own_settings["cgroup_parent"]  # It would have to be delegated.
        self.settings = dict(self._own_settings)
        self._processes = []
        self._siblings = []
        self._spec_files = 0

    def sibling(self):
        site = Site(self.path / f"sibling-{len(self._siblings)}", self.settings["lease_dir"])
        self._siblings.append(site)
        return site

    @asynccontextmanager
    async def engine(self, **more):
        self.state_dir.mkdir(0o700, exist_ok=True)
        (self.state_dir / "start.lock").touch()
        async with open_engine(Settings.parse(sources.gather(self.settings | more))) as engine:
            yield LocalService(engine, ROOT)

    @property
    def env(self):
        env = {key: text for key, text in os.environ.items() if "ASYNCCONTAINER_" not in key}
        explicit = sources.gather(self.settings)
        return env | {f"ASYNCCONTAINER_{name.upper()}": text for name, text in explicit.items()}

    def command(self, *arguments):
        return [*COMMAND, *map(str, arguments)]

    def cli(self, *arguments, **options):
        if options.get("input") is None and "stdin" not in options:
            options.pop("input", None)
            options["stdin"] = subprocess.DEVNULL
        defaults = {"env": self.env, "text": True, "stdout": subprocess.PIPE}
        options = defaults | {"stderr": subprocess.PIPE} | options
        return subprocess.run(self.command(*arguments), **options)

    def popen(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"env": self.env} | pipes | options
        return self.own(subprocess.Popen(self.command(*arguments), **options))

    def own(self, process):
        """Have the process ended with the test."""
        self._processes.append(process)
        return process

    def start_agent(self, *flags, **options):
        agent = self.popen("agent", *flags, **options)
        line = agent.stdout.readline()
        assert line == b"ready\n", agent.stderr.read().decode() if agent.stderr else line
        return agent

    def spec_file(self, spec):
        self._spec_files += 1
        path = self.path / f"spec-{self._spec_files}.json"
        path.write_text(json.dumps(spec))
        return str(path)

    def cgroups(self):
        """The folders beneath this site's cgroup parent, in every hierarchy."""
        return [Path(top) for parent in self._parents() for top, _, _ in os.walk(parent)][::-1]

    def close(self):
        """End everything, and name what was left behind."""
        leaks = [leak for site in self._siblings for leak in site.close()]
        for process in self._processes:
            process.send_signal(signal.SIGSTOP)  # Or an agent would replace its watchdog.
        if (self.state_dir / "agent.watchdog").exists():
            for process in watchdogs(self):
                kill(process)
        for process in self._processes:
            with process:
                process.send_signal(signal.SIGKILL)
        self._empty()
        leaks += self.state_dir.glob("containers/*")
        parents = self._parents()
        for folder in self.cgroups():
            if folder not in parents:
                leaks.append(folder)
            for pid in (folder / "cgroup.procs").read_text().split():
                leaks.append(f"process {pid}")
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with suppress(OSError):
                folder.rmdir()
        if not leaks and not os.path.ismount(self.state_dir):
            remove_any_tree(self.state_dir)
        return leaks

    def _is_roots(self):
        return os.geteuid() == 0

    def _empty(self):
        if (self.state_dir / "start.lock").exists():
            with suppress(Error):
                Client({"state_dir": str(self.state_dir)}).stop_agent()
        if (self.state_dir / "state.db").exists():
            # In a thread, since the test's event loop may still be set in this one.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, self._remove_containers()).result()

    async def _remove_containers(self):
        self.settings = dict(self._own_settings)
        async with self.engine() as engine:
            ids = [status.id for status in await engine.containers(all=True)]
            # Queued ones first, or they would start as the others end.
            await asyncio.gather(*(engine.remove(id, force=True) for id in reversed(ids)))

    def _parents(self):
        if ONLY_V2:
            return list(Path("/sys/fs/cgroup").glob(self.cgroup))
        own = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        places = {
            Path("/sys/fs/cgroup", top, path.lstrip("/"), self.cgroup)
            for _, controllers, path in own
            for top in ([controllers.removeprefix("name=")] if controllers else ["unified"])
        }
        return [place for place in places if place.is_dir()]


class UserSite(Site):
    """Made by root, for an unprivileged account that runs every command and agent.

    `path` is the account's own, and has the same name inside its namespace.
    """

    def __init__(self, path, lease_dir=None, *, subordinate=True, reach=(), number=0):
        super().__init__(path / "site", lease_dir)
        reach = [self.path, *reach]
        self.account = Account(
            path / "account", subordinate=subordinate, reach=reach, number=number
        )
        self.account.give(self.path)

    @property
    def env(self):
        return self.account.environment(super().env)

    def command(self, *arguments):
        return self.account.command(*super().command(*arguments))

    def close(self):
        with self.account:
            return super().close()

    def _is_roots(self):
        return False

    def _empty(self):
        if (self.state_dir / "state.db").exists():
            self.cli("agent", "stop")
            self.settings = dict(self._own_settings)
        if any(self.state_dir.glob("containers/*")):
            self.cli("rm", "-f", *reversed(self.cli("ps", "-a", "-q").stdout.split()))
            self.cli("agent", "stop")
