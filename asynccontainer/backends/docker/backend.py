"""The hooks that have Docker make and remove a container, which a stand-in for init then runs."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from asynccontainer.auth.principal import run_as
from asynccontainer.backends.docker import flags, readings, refusals
from asynccontainer.backends.docker.client import Client
from asynccontainer.errors import Error, HostError
from asynccontainer.images.config import stop_signal
from asynccontainer.images.sources import Config
from asynccontainer.isolators.base import Exit, Host, Isolator, Verdict, Workload
from asynccontainer.isolators.cgroups import controls
from asynccontainer.isolators.cgroups.controls import Cgroup
from asynccontainer.isolators.cgroups.isolator import out_of_memory
from asynccontainer.isolators.filesystem import check_present, devices
from asynccontainer.isolators.network import host_ports
from asynccontainer.isolators.network.isolator import port_variables
from asynccontainer.linux.process import identify
from asynccontainer.runtime.docker.variables import handed_over
from asynccontainer.runtime.interpreter import python_command, python_environment
from asynccontainer.runtime.plan import DEFAULT_WINDOW, LaunchPlan
from asynccontainer.scheduler.allocator import Budget
from asynccontainer.spec import Spec

_ENGINE, _ID = f"{refusals.OUR_LABELS}engine", f"{refusals.OUR_LABELS}id"
_CREATE_SECONDS = 90
_LONGEST_RETRY_SECONDS = 600


class DockerIsolator(Isolator):
    """A container's state has its `image`; `client` while Docker may have it; `may_run` once
    it could have been started; and `init`, its pid 1.
    The engine's has the `client` that was last used.
    """

    name = "docker"
    explains_success = True
    deadline = 150  # Every call has a shorter one, with a better message.
    _is_lazy = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._present: dict[str, Workload] = {}
        self._running: dict[str, tuple[int, dict[str, Cgroup]]] = {}
        self._creating = anyio.Semaphore(16)

    async def recover(self, workloads: Sequence[Workload]) -> None:
        self._present = {each.id: each for each in workloads if _client_of(each._states)}
        if stored := self.host.state.get("client"):
            self.host.start_soon(partial(self._remove_orphans, msgspec.convert(stored, Client)))

    def _refuse(self, spec: Spec) -> None:
        refusals.check(spec)

    async def check(self, workload: Workload) -> None:
        spec = workload.spec
        refusals.check_is_outside_slurm()
        devices.check_gpus_can_be_given(spec, self.host._settings)
        Budget(self.host._settings).check(workload)
        await _check_paths(workload)
        client = Client.find(self.host._settings)
        refusals.check_daemon(spec, await client.info())
        # A daemon without one would give the container no network, and not say so.
        if spec.network == "bridge":
            networks = await client.call("network", "ls", "--format={{.Name}}")
            if "bridge" not in networks.split():
                raise Error('Docker\'s daemon has no bridge\nUse "network": "none" or "host".')

    async def provision(self, workload: Workload) -> None:
        spec, client = workload.spec, Client.find(self.host._settings)
        if "image" in self.state(workload):
            return
        assert spec.image
        found = None if spec.pull == "always" else await _look_up(client, spec.image)
        if not found and spec.pull == "never":
            raise Error(
                f'Docker does not have {spec.image}, and the spec says "pull": "never"\n'
                "Get it first, with `docker pull`."
            )
        if not found:
            await client.pull(spec.image)
            found = await client.json("image", "inspect", spec.image)
        config = found.get("Config") or {}
        self.state(workload)["image"] = {
            "id": found["Id"],
            "variables": [each.partition("=")[0] for each in config.get("Env") or ()],
            "workdir": config.get("WorkingDir") or "",
            "stop_signal": stop_signal(Config(stop_signal=config.get("StopSignal") or "")),
        }

    async def prepare(self, workload: Workload) -> LaunchPlan:
        spec, client = workload.spec, Client.find(self.host._settings)
        await _check_paths(workload)
        self._present[workload.id] = workload
        host_ports.pick(workload, self._present.values())
        fixed = port_variables(workload) | flags.fixed_variables(workload)
        return LaunchPlan(
            env=fixed,
            terminal=DEFAULT_WINDOW if spec.tty else None,
            has_input=spec.stdin,
            stop_signal=self.state(workload)["image"]["stop_signal"],
            stop_grace=spec.stop_grace,
            stand_in={
                "argv": python_command("runtime.docker.main:main"),
                "python_environment": python_environment(),
                "program": client.program,
                "environment": client.environment,
                "name": self._name(workload),
                "fixed_env": fixed,
            },
        )

    async def isolate(self, workload: Workload, pid: int) -> None:
        client, state = Client.find(self.host._settings), self.state(workload)
        state["client"] = stored = msgspec.to_builtins(client)
        if self.host.state.get("client") != stored:
            self.host.state["client"] = stored
            await self.host.checkpoint()
        await workload.checkpoint()
        async with self._creating:
            creating = asyncio.create_task(self._create(client, workload))
            try:
                await asyncio.shield(creating)
            except Error as error:
                if isinstance(error, HostError) or await _look_up(client, state["image"]["id"]):
                    raise
                del state["image"]  # So `provision` gets it again.
                raise HostError(f"Docker no longer has {workload.spec.image}") from None
            finally:
                # The daemon would go on without its client, and finish after the clean-up.
                await asyncio.gather(creating, return_exceptions=True)
        state["may_run"] = True

    async def watch(self, workload: Workload) -> Verdict | None:
        with suppress(Error, OSError):
            found = await self._inspect(workload)
            pid = found["State"]["Pid"]
            cgroups = readings.cgroups_of(pid, found["Id"])
            self._running[workload.id] = pid, cgroups
            if cgroups:
                self.state(workload)["init"] = list(identify(pid))
                workload._on_init(pid)
                await workload.checkpoint()
            if workload.spec.network == "bridge":
                bridge = found["NetworkSettings"]["Networks"].get("bridge", {})
                workload.address = bridge.get("IPAddress") or None
            if memory := cgroups.get("memory"):
                await controls.until_oom_kill(memory)
                return out_of_memory(workload.spec)
        return None

    async def usage(self, workload: Workload) -> Mapping[str, Any]:
        if not workload.pid:
            return {}
        if workload.id not in self._running:
            found = await self._inspect(workload)
            pid = found["State"]["Pid"]
            self._running[workload.id] = pid, readings.cgroups_of(pid, found["Id"])
        return readings.usage(*self._running[workload.id], workload.spec.network == "bridge")

    async def explain(self, workload: Workload, exit: Exit) -> Verdict | None:
        may_be_oom = exit.code != 0 or workload.spec.resources.memory
        if may_be_oom and self.state(workload).get("may_run"):
            with suppress(Error):
                if (await self._inspect(workload))["State"].get("OOMKilled"):
                    return out_of_memory(workload.spec)
        return None

    async def cleanup(self, workload: Workload) -> None:
        state, failure = self.state(workload), None
        if client := _client_of(workload._states):
            try:
                await self._remove(client, workload.id)
            except Error as error:
                if state.get("may_run"):
                    raise
                failure = error
        for key in ("client", "may_run", "init"):
            state.pop(key, None)
        workload._on_init = lambda pid: None
        self._present.pop(workload.id, None)
        self._running.pop(workload.id, None)
        workload.address, workload.ports = None, []
        if client and failure:  # It never ran, so its GPUs need not wait for the daemon.
            self.host.start_soon(partial(self._remove_orphans, client))

    async def _create(self, client: Client, workload: Workload) -> None:
        spec, image = workload.spec, self.state(workload)["image"]
        arguments = [
            f"--name={self._name(workload)}",
            *flags.options(workload, await devices.nodes(spec), image["workdir"]),
            f"--label={_ENGINE}={self.host.engine_id}",
            f"--label={_ID}={workload.id}",
        ]
        env, unset = flags.variables(workload, image["variables"])
        with handed_over(env, client.environment, unset) as given:
            if client.is_nvidia_wrapper:
                given.environment["NV_GPU"] = ",".join(workload.gpus) or "void"
            else:
                arguments += flags.gpus(workload.gpus)
            await client.call(
                *("create", *arguments, *given.flags, *flags.image_and_command(spec, image["id"])),
                seconds=_CREATE_SECONDS,
                environment=given.environment,
                inherited=[given.descriptor],
            )

    def _name(self, workload: Workload) -> str:
        return f"asynccontainer-{self.host.engine_id[:12]}-{workload.id}"

    async def _inspect(self, workload: Workload) -> dict[str, Any]:
        client = _client_of(workload._states)
        assert client
        return await client.json("container", "inspect", self._name(workload))

    async def _list(self, client: Client, *filters: str) -> list[list[str]]:
        """Docker's id, ours and the name, for each that has this engine's label."""
        text = await client.call(
            *("ps", "--all", f"--filter=label={_ENGINE}={self.host.engine_id}", *filters),
            '--format={{.ID}} {{.Label "' + _ID + '"}} {{.Names}}',
        )
        return [line.split() for line in text.splitlines()]

    async def _remove(self, client: Client, id: str) -> None:
        """It has gone only when a list that Docker gave lacks it."""
        failure = None
        for is_last_look in (False, True):
            listed = await self._list(client, f"--filter=label={_ID}={id}")
            # A container of an image that was committed from ours has our labels, but not our name.
            ours = [row[0] for row in listed if row[-1].endswith(f"-{id}")]
            if not ours:
                return
            if not is_last_look:
                try:
                    await client.call("rm", "--force", "--volumes", *ours)
                except Error as error:
                    failure = error
        raise failure or Error("Docker still lists the container after removing it")

    async def _remove_orphans(self, client: Client) -> None:
        delay = 1
        while os.path.exists(client.program):
            with suppress(Error):
                for row in await self._list(client):
                    if len(row) == 3 and row[1] not in self._present and row[2].endswith(row[1]):
                        await client.call("rm", "--force", "--volumes", row[0])
                return
            await anyio.sleep(delay := min(2 * delay, _LONGEST_RETRY_SECONDS))


async def _check_paths(workload: Workload) -> None:
    await devices.nodes(workload.spec)
    if workload.spec.volumes:
        await run_as(workload.member, partial(check_present, workload.spec))


def _client_of(states: Mapping[str, Mapping[str, Any]]) -> Client | None:
    stored = states.get(DockerIsolator.name, {}).get("client")
    return msgspec.convert(stored, Client) if stored else None


async def _look_up(client: Client, image: str) -> dict[str, Any] | None:
    try:
        return await client.json("image", "inspect", image)
    except Error as error:
        if "no such image" not in str(error).lower():
            raise
    return None
