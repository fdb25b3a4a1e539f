"""The bridge: a launch with a port, that port's throughput, and a launch among many others."""

import json
import re
import shutil
import subprocess
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from asynccontainer import Containerizer
from tests.benchmarks.harness.bench import call
from tests.benchmarks.harness.report import Report
from tests.benchmarks.harness.timing import interleave

OURS, PODMAN = "`asynccontainer launch --rm`", "`podman run --rm`"
IPERF_PORTS = {OURS: 5301, PODMAN: 5302}


async def measure(bench):
    rounds, transfers, crowd = (2, 1, 5) if bench.quick else (30, 5, 200)
    with _uplink():
        with bench.agent() as command_line:
            launches = await _launches(bench, command_line, rounds)
            rates = _throughput(bench, command_line, transfers, 1 if bench.quick else 2)
        alone, crowded = await _among_others(bench, rounds, crowd)

    return Report(
        ["On the bridge, with one port", "Median"],
        [
            *(
                [f"{name}, {rounds} runs", f"{median(times):.1f} ms"]
                for name, times in launches.items()
            ),
            [f"iperf3 to our port, {transfers} runs", f"{median(rates[OURS]):.1f} Gbit/s"],
            [f"iperf3 to podman's port, {transfers} runs", f"{median(rates[PODMAN]):.1f} Gbit/s"],
            [f"`engine.run` beside no other, {rounds} runs", f"{alone:.1f} ms"],
            [f"`engine.run` beside {crowd} others, {rounds} runs", f"{crowded:.1f} ms"],
        ],
    )


@contextmanager
def _uplink():
    """A default route that leads nowhere: both ends are in the benchmarks' own namespace."""
    call(["ip", "link", "add", "uplink", "type", "veth", "peer", "name", "wire"])
    try:
        call(["ip", "address", "add", "198.51.100.2/24", "dev", "uplink"])
        for link in ("uplink", "wire"):
            call(["ip", "link", "set", link, "up"])
        call(["ip", "route", "add", "default", "via", "198.51.100.1"])
        yield
    finally:
        call(["ip", "link", "delete", "uplink"])


async def _launches(bench, command_line, rounds):
    spec = bench.spec_file("/bin/true", network="bridge", ports=["8080:80"])
    ours = [*command_line, "launch", "--rm", spec]
    flags = ["--rm", "--publish=127.0.0.1:8081:80"]
    podman = bench.podman_run("/bin/true", flags=flags, network="bridge")
    return await interleave({OURS: partial(call, ours), PODMAN: partial(call, podman)}, rounds)


def _throughput(bench, command_line, transfers, seconds):
    """Gbit/s of each transfer, by name."""
    server = (_install(bench.root, "iperf3"), "--server", "--one-off", "--forceflush")
    ports = {name: f"127.0.0.1:{port}:5201" for name, port in IPERF_PORTS.items()}
    spec = bench.spec_file(*server, network="bridge", ports=[ports[OURS]])
    flags = ["--rm", f"--publish={ports[PODMAN]}"]
    commands = {
        OURS: [*command_line, "launch", "--rm", spec],
        PODMAN: bench.podman_run(*server, flags=flags, network="bridge"),
    }
    rates = {name: [] for name in commands}
    for _ in range(transfers):
        for name, command in commands.items():
            rates[name].append(_transfer(command, IPERF_PORTS[name], seconds))
    return rates


def _transfer(command, port, seconds):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
        try:
            if not any(b"listening" in line for line in server.stdout):
                raise SystemExit(f"iperf3 did not start under {command[0]}.")
            client = ["iperf3", "--json", "--connect-timeout=5000", f"--time={seconds}"]
            result = json.loads(call([*client, "--client=127.0.0.1", f"--port={port}"]))
            if "error" in result:
                raise SystemExit(f"iperf3 to {command[0]}: {result['error']}")
            server.communicate()
        finally:
            server.terminate()
    return result["end"]["sum_received"]["bits_per_second"] / 1e9


def _install(root, name):
    """Copies one of the host's programs into the root, with its libraries."""
    program = shutil.which(name)
    for path in [program, *re.findall(r"(/\S+) \(0x", call(["ldd", program]))]:
        copy = root / Path(path).relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return program


async def _among_others(bench, rounds, crowd):
    """The median milliseconds of a launch with no other container, and with `crowd` of them."""
    bridged = {"network": "bridge", "ports": ["80"]}
    async with Containerizer(**bench.settings("engine")) as engine, AsyncExitStack() as others:

        async def run():
            result = await engine.run(bench.spec("/bin/true") | bridged)
            assert result.exit_code == 0, result

        async def timed():
            return median((await interleave({"run": run}, rounds))["run"])

        alone = await timed()
        for _ in range(crowd):
            await others.enter_async_context(engine.open(bench.spec("sleep", "3600") | bridged))
        return alone, await timed()
