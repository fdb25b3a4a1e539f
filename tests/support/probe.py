"""Isolators that misbehave on request, installed as a third party's would be."""

import asyncio
import os
import signal
from pathlib import Path

from asynccontainer import Isolator
from asynccontainer.isolators import Plan

NAMES = {"probe": "Probe", "peer": "Peer", "dependent": "Dependent"}


def install(folder):
    """Give the folder to put on the import path."""
    record = folder / "probe-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 1\n")
    points = "".join(f"{name} = {__name__}:{kind}\n" for name, kind in NAMES.items())
    (record / "entry_points.txt").write_text(f"[asynccontainer.isolators]\n{points}")
    return folder


def held(site):
    """What the probes have taken and not given back."""
    return sorted(path.name for path in site.state_dir.glob("isolators/*/held-*"))


class Probe(Isolator):
    """Its options map a hook to what goes wrong in it, once. Each hook takes or gives a file."""

    name = "probe"
    deadline = 1
    # For tests that run the engine in their own process: called with (isolator, hook).
    observer = None

    async def step(self, hook, workload, take=None, give=()):
        self.host.folder.mkdir(parents=True, exist_ok=True)
        if take:
            self._file(take, workload).touch()
        if Probe.observer:
            await Probe.observer(self.name, hook)
        action = (self.options(workload) or {}).get(hook)
        seen = Path(self.host.folder, f"seen-{hook}-{workload.id}")
        if action and not seen.exists():
            seen.touch()
            await _misbehave(action)
        for name in give:
            self._file(name, workload).unlink(missing_ok=True)

    def _file(self, name, workload):
        return self.host.folder / f"held-{name}-{workload.id}"

    async def check(self, workload):
        await self.step("check", workload)

    async def provision(self, workload):
        await self.step("provision", workload)

    async def admit(self, workload, spoken_for):
        await self.step("admit", workload, take="reservation")

    async def prepare(self, workload):
        await self.step("prepare", workload, take="preparation")
        return Plan(env=(self.options(workload) or {}).get("env", {}))

    async def isolate(self, workload, pid):
        await self.step("isolate", workload, take="isolation")

    async def watch(self, workload):
        await self.step("watch", workload)

    async def update(self, workload):
        await self.step("update", workload)

    async def explain(self, workload, exit):
        await self.step("explain", workload)

    async def cleanup(self, workload):
        await self.step("cleanup", workload, give=["preparation", "isolation"])

    async def release(self, workload):
        await self.step("release", workload, give=["reservation"])


class Peer(Probe):
    name = "peer"


class Dependent(Probe):
    name = "dependent"
    requires = ("probe",)


async def _misbehave(action):
    match action:
        case "raise":
            raise RuntimeError("asked to")
        case "cancel":
            raise asyncio.CancelledError
        case "hang":
            await asyncio.Event().wait()
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
