"""One cluster serves all of these. Each node has its own agent and its own stand-in GPUs."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from asynccontainer import Error, LaunchError, OutputLimitError, SpecError, connect
from asynccontainer.linux.namespaces import bring_up_loopback
from asynccontainer.protocol import sockets
from tests.support.cluster import ray_cluster
from tests.support.driver import MockGpu, make_driver
from tests.support.gate import Watched
from tests.support.site import Site, sh

pytestmark = pytest.mark.skipif(os.environ.get("TEST_LANE") != "ray", reason="run `make test-ray`")

if os.environ.get("TEST_LANE") == "ray":
    import ray

    from asynccontainer.integrations.ray import run, run_many

NODES = "echo /dev/nvidia[0-9]*"
FOREVER = "echo up > /gate/{0}; exec sleep 1000"


@dataclass
class Node:
    site: Site
    process: object
    visible: str
    minors: dict  # Of the GPUs that Ray was given, by UUID.

    @property
    def only(self):
        return {"label_selector": {"ray.io/node-id": self.process.node_id}}

    @property
    def agent(self):
        with sockets.connect(str(self.site.state_dir / "agent.sock")) as connection:
            return psutil.Process(sockets.peer(connection)[0])

    def connect(self):
        return connect(**self.site.settings)

    async def leftovers(self):
        async with self.connect() as engine:
            holders = [id for gpu in await engine.gpus() for id in gpu.containers]
            return [*await engine.list(all=True), *holders]


class Cluster:
    def __init__(self, nodes, path):
        self.nodes, self.path, self.sites = nodes, path, []

    def add(self, indexes, *, by_uuid=False, cpus=2):
        """A node with three GPUs, of which Ray is given some. No minor equals its index."""
        site = Site(self.path / f"node{len(self.sites)}")
        self.sites.append(site)
        gpus = [MockGpu(minor=minor) for minor in (5, 3, 4)]
        site.settings["nvidia_driver_root"] = make_driver(site.path / "driver", gpus).root
        visible = ",".join(gpus[index].uuid if by_uuid else str(index) for index in indexes)
        env = site.env | {"CUDA_VISIBLE_DEVICES": visible}
        process = self.nodes.add(env, num_cpus=cpus, num_gpus=len(indexes))
        return Node(site, process, visible, {gpus[at].uuid: gpus[at].minor for at in indexes})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    bring_up_loopback()
    with ray_cluster() as nodes:
        cluster = Cluster(nodes, tmp_path_factory.mktemp("ray"))
        cluster.a, cluster.b = cluster.add([2, 1]), cluster.add([2], by_uuid=True)
        ray.init(address=nodes.address)
        yield cluster
    assert [leak for site in cluster.sites for leak in site.close()] == []


async def reported(gate, *names):
    """Waits until a container has written to each of these pipes."""
    for name in names:
        pipe = os.open(gate.path / name, os.O_RDONLY | os.O_NONBLOCK)
        written = asyncio.Event()
        asyncio.get_running_loop().add_reader(pipe, written.set)
        try:
            async with asyncio.timeout(90):
                await written.wait()
        finally:
            asyncio.get_running_loop().remove_reader(pipe)
            os.close(pipe)


async def release(gate, *names):
    for name in names:
        await asyncio.to_thread(gate.open, name)


async def until_terminated(events, *names):
    left = set(names)
    async for event in events:
        if event.state == "terminated":
            left.discard(event.name)
        if not left:
            return


async def collect(outcomes):
    return {index: outcome async for index, outcome in outcomes}


@asynccontextmanager
async def running(gate, name, node, **options):
    """Gives the call's task and the container's process, which holds all the node's GPUs."""
    spec = gate.spec(FOREVER.format(name), name, name=name, resources={"gpus": len(node.minors)})
    async with node.connect() as engine:
        call = asyncio.create_task(run(spec, placement=node.only, **options))
        await reported(gate, name)
        container = await engine.get(name)
        async with aclosing(engine.events(0)) as events:
            async for event in events:
                if (event.id, event.state) == (container.id, "running"):
                    break
        yield call, Watched((await container.status()).pid)


def workers_of(node):
    """Those of this test's own raylet that run a container now."""
    raylet = psutil.Process(node.process.all_processes["raylet"][0].process.pid)
    return [child for child in raylet.children() if "run_container" in " ".join(child.cmdline())]


async def test_every_gpu_of_the_cluster_at_once_and_results_as_they_finish(cluster, gate):
    names = ["x", "y", "z"]
    script = NODES + "; echo up > /gate/up-{0}; hold {0}"
    specs = [gate.spec(script.format(n), n, f"up-{n}", resources={"gpus": 1}) for n in names]
    results = []
    async with aclosing(run_many(specs)) as outcomes:
        following = asyncio.ensure_future(anext(outcomes))
        await reported(gate, *(f"up-{name}" for name in names))
        for index in (1, 2, 0):
            await release(gate, names[index])
            place, result = await (anext(outcomes) if results else following)
            assert place == index
            results.append(result)
    seen = {(r.status.labels["ray.node"], *r.status.gpus, r.stdout.decode()) for r in results}
    assert seen == {
        (node.process.node_id, uuid, f"/dev/nvidia{minor}\n")
        for node in (cluster.a, cluster.b)
        for uuid, minor in node.minors.items()
    }
    # Two tasks raced to start this agent, each with one GPU in its own variable.
    assert cluster.a.agent.environ()["CUDA_VISIBLE_DEVICES"] == cluster.a.visible == "2,1"


async def test_the_gpu_is_the_one_that_ray_assigned_and_not_the_engines_choice(cluster):
    @ray.remote(num_gpus=1, num_cpus=0, **cluster.a.only)
    class Holder:
        def ids(self):
            return ray.get_runtime_context().get_accelerator_ids()["GPU"]

    holder = Holder.remote()
    [taken] = await holder.ids.remote()
    result = await run(sh(NODES, resources={"gpus": 1}), placement=cluster.a.only)
    ray.kill(holder)
    assert result.stdout == {"2": b"/dev/nvidia3\n", "1": b"/dev/nvidia4\n"}[taken]
    both = await run(sh(NODES, resources={"gpus": 2, "cpus": 1.5, "memory": "64M"}))
    assert both.stdout == b"/dev/nvidia3 /dev/nvidia4\n"
    # Ray leaves the node's variable in place for a task without GPUs.
    none = await run(sh(f"{NODES}; echo no >&2; exit 7"), placement=cluster.a.only)
    assert (none.exit_code, none.stdout, none.stderr) == (7, b"/dev/nvidia[0-9]*\n", b"no\n")
    assert none.status.gpus == []


async def test_three_thirds_share_a_gpu(cluster, gate):
    resources = {"gpus": {"share": "1/3"}, "cpus": 0.5}
    script = "echo up > /gate/up-{0}; hold {0}"
    specs = [gate.spec(script.format(n), n, f"up-{n}", resources=resources) for n in "xyz"]
    call = asyncio.create_task(collect(run_many(specs, placement=cluster.b.only)))
    await reported(gate, "up-x", "up-y", "up-z")
    async with cluster.b.connect() as engine:
        shares = [[holder.share for holder in gpu.holders] for gpu in await engine.gpus()]
    await release(gate, *"xyz")
    assert [result.status.gpus for result in (await call).values()] == [[*cluster.b.minors]] * 3
    assert shares == [[], [], [pytest.approx(1 / 3)] * 3]


async def test_what_ray_cannot_place_is_refused_before_anything_starts(cluster, gate):
    harmless = gate.spec("mark ran")
    for gpus in ("all", {"devices": [1]}, {"model": "H100"}, {"min_memory": "1G"}, {"mig": "1g"}):
        with pytest.raises(SpecError, match=r"specs\[1\]: resources.gpus.*Ray cannot place"):
            run_many([harmless, sh("true", resources={"gpus": gpus})])
    with pytest.raises(SpecError, match=r"asyncio\.timeout"):
        await run(sh("true", queue_timeout=1))
    for key, value in {"after": ["first"], "array": 2}.items():
        with pytest.raises(SpecError, match=rf"specs\[1\]: {key}: "):
            run_many([harmless, sh("true", **{key: value})])
    with pytest.raises(SpecError, match="for one spec, use run"):
        run_many(harmless)
    with pytest.raises(Error, match="no Ray node has 1 CPU, 3 GPU"):
        await collect(run_many([harmless, sh("true", resources={"gpus": 3})]))
    for options in (
        {"retries": -1},
        {"placement": {"num_gpus": 1}},
        {"placement": {"resources": {"GPU": 1}}},
        {"placement": {"scheduling_strategy": "nearby"}},
    ):
        with pytest.raises(Error, match=next(iter(options))):
            await run(harmless, **options)
    assert await collect(run_many([])) == {}
    assert gate.marks == []


async def test_errors_arrive_as_themselves_and_paths_start_at_the_caller(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").write_text("found")
    specs = [
        {"command": ["/no/such/program"]},
        sh("true", volumes=["absent:/data"]),
        sh("cat /data", volumes=["here:/data"]),
    ]
    outcomes = await collect(run_many(specs))
    assert (type(outcomes[0]), outcomes[0].status.exec_error) == (LaunchError, "not_found")
    assert type(outcomes[1]) is SpecError
    assert f"{tmp_path}/absent" in str(outcomes[1])
    assert "On the Ray node" in outcomes[1].__notes__[0]  # Only it knows which paths it has.
    assert outcomes[2].stdout == b"found"
    with pytest.raises(LaunchError, match="/no/such/program"):
        await run(specs[0])


async def test_cancelling_a_call_ends_its_container_before_it_returns(cluster, gate):
    async with running(gate, "cancelled", cluster.a, retries=3) as (call, process):
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert process.has_ended()
    assert await cluster.a.leftovers() == []


async def test_closing_the_iterator_ends_what_runs_and_what_waits(cluster, gate):
    specs = [
        gate.spec("hold first", "first"),
        gate.spec(FOREVER.format("second"), "second", resources={"gpus": 1}),
        gate.spec("mark ran", resources={"gpus": 1}),
    ]
    async with aclosing(run_many(specs, placement=cluster.b.only)) as outcomes:
        first = asyncio.ensure_future(anext(outcomes))
        await reported(gate, "second")
        await release(gate, "first")
        assert (await first)[0] == 0
    assert await cluster.b.leftovers() == []
    assert gate.marks == []


async def test_calls_that_are_cancelled_together_start_none_that_waits(cluster, gate):
    one_gpu = {"resources": {"gpus": 1}}
    first = gate.spec(FOREVER.format("holder"), "holder", **one_gpu)
    calls = [asyncio.create_task(run(first, placement=cluster.b.only))]
    await reported(gate, "holder")
    options = {"placement": cluster.b.only, "wait_for_nodes": True}  # It is submitted at once.
    waiting = gate.spec("mark ran", **one_gpu)
    calls += [asyncio.create_task(run(waiting, **options)) for _ in range(50)]
    await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert (gate.marks, await cluster.b.leftovers()) == ([], [])


async def test_a_timeout_and_cut_output_do_not_pass_for_success(cluster):
    late = await run(sh("trap 'exit 0' TERM; sleep 600 & wait", timeout=1))
    assert (late.exit_code, late.status.exit_code) == (124, 0)
    cut = await run(sh("echo 12345"), max_output=2)
    assert (cut.stdout, cut.truncated) == (b"12", True)
    with pytest.raises(OutputLimitError) as caught:
        await run(sh(f"head -c {(128 << 20) + 1} /dev/zero"))
    assert len(caught.value.result.stdout) == 128 << 20


@pytest.mark.parametrize("how", ["kill", "force"])
async def test_a_workers_death_ends_the_container_and_spares_the_agent(
    cluster, gate, monkeypatch, how
):
    node = cluster.b
    async with running(gate, how, node) as (call, process):
        agent = node.agent
        if how == "kill":
            [worker] = workers_of(node)
            worker.send_signal(signal.SIGKILL)
            with pytest.raises(Error, match=r"(?s)was lost.*retries="):
                await call
        else:
            cancel = ray.cancel
            monkeypatch.setattr(ray, "cancel", lambda ref, **_: cancel(ref, force=True))
            call.cancel()
            await asyncio.wait([call])
        process.wait()
    after = await run(sh("true", resources={"gpus": 1}), placement=node.only)
    assert after.status.gpus == [*node.minors]
    assert node.agent == agent


async def test_a_node_that_comes_and_is_lost_with_retries_only_where_asked(cluster, gate):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    large = asyncio.create_task(run(sh("true", resources={"gpus": 3}), wait_for_nodes=True))
    doomed = await asyncio.to_thread(cluster.add, [0, 1, 2])
    assert {*(await large).status.gpus} == {*doomed.minors}
    there = NodeAffinitySchedulingStrategy(doomed.process.node_id, soft=True)
    script = "grep -q {0} /gate/marks && {{ mark {0}; exit; }}; mark {0}; " + FOREVER

    def start(name, retries):
        spec = gate.spec(script.format(name), name, name=name, resources={"gpus": 1})
        call = run(spec, retries=retries, placement={"scheduling_strategy": there})
        return asyncio.create_task(call)

    once, twice = start("once", 0), start("twice", 1)
    await reported(gate, "once", "twice")
    async with doomed.connect() as engine:
        assert len(await engine.list()) == 2
        events = engine.events()
        cluster.nodes.kill(doomed.process)
        with pytest.raises(Error, match="was lost"):
            await once
        assert (await twice).status.gpus[0] in cluster.a.minors | cluster.b.minors
        async with aclosing(events):
            await until_terminated(events, "once", "twice")
    assert sorted(gate.marks) == ["once", "twice", "twice"]


async def test_the_callers_death_ends_its_containers(cluster, gate):
    spec = gate.spec(FOREVER.format("orphan"), "orphan", name="orphan")
    program = (
        "import asyncio, ray; from asynccontainer.integrations.ray import run; "
        f"ray.init({cluster.nodes.address!r}); "
        f"asyncio.run(run({spec!r}, placement={cluster.b.only!r}))"
    )
    caller = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await reported(gate, "orphan")
    async with cluster.b.connect() as engine, aclosing(engine.events()) as events:
        caller.kill()
        await caller.wait()
        await until_terminated(events, "orphan")


def test_the_example(cluster):
    example = Path(__file__).parents[3] / "examples/ray_sweep.py"
    env = os.environ | {"RAY_ADDRESS": cluster.nodes.address}
    printed = subprocess.check_output([sys.executable, example], env=env, text=True)
    assert len(re.findall(r"rate \S+ loss \S+ on GPU-", printed)) == 6
    assert "best rate: 0.3" in printed
