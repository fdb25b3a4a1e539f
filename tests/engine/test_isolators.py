import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from asynccontainer import SettingsError, SpecError
from asynccontainer.errors import LaunchError
from asynccontainer.isolators import Plan, Verdict, Waiting
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.support.probe import Probe, held
from tests.support.site import launch, run, sh
from tests.support.tools import UV, needs_uv

pytestmark = pytest.mark.usefixtures("probes")

BEFORE_THE_COMMAND = ["check", "provision", "admit", "prepare", "isolate"]


async def until_cleaned(site, engine):
    """A failed clean-up is retried in the background, which ends with the record's deletion."""
    while held(site) or any(site.state_dir.glob("containers/*")):
        await run(engine, sh("true"))


def own_cgroups(site):
    return [folder for folder in site.cgroups() if folder.name != site.cgroup]


async def test_independent_hooks_overlap(site):
    both = asyncio.Barrier(2)

    async def meet(name, hook):
        if hook in ("check", "provision", "prepare", "isolate", "cleanup", "release"):
            await both.wait()

    Probe.observer = meet
    async with site.engine(isolation="probe,peer") as engine:
        status = (await run(engine, sh("true"))).status
    assert (status.exit_code, status.message) == (0, None)


async def test_an_isolator_runs_after_what_it_requires_and_cleans_up_before(site):
    calls = []

    async def note(name, hook):
        calls.append((hook, name))
        await asyncio.sleep(0)
        calls.append((hook, name))

    Probe.observer = note
    async with site.engine(isolation="dependent,probe") as engine:
        await run(engine, sh("true"))
    forwards = ["probe", "probe", "dependent", "dependent"]
    for hook, order in [("prepare", forwards), ("isolate", forwards), ("cleanup", forwards[::-1])]:
        assert [name for each, name in calls if each == hook] == order


@pytest.mark.parametrize("hook", ["admit", "prepare", "isolate"])
async def test_a_launch_whose_hook_hangs_is_tried_again(site, gate, hook):
    async with site.engine() as engine:
        result = await run(engine, gate.spec("mark ran", isolators={"probe": {hook: "hang"}}))
    assert (result.exit_code, gate.marks, held(site)) == (0, ["ran"], [])


@pytest.mark.parametrize(
    ("hook", "answer"),
    [
        ("admit", "later"),
        ("admit", Waiting(message=5)),
        ("prepare", {"env": {}}),
        ("prepare", Plan(env={"A": object()})),
    ],
)
async def test_a_wrong_answer_fails_the_launch_and_names_the_plug_in(
    site, monkeypatch, hook, answer
):
    async def give(self, *arguments):
        return answer

    monkeypatch.setattr(Probe, hook, give)
    async with site.engine() as engine:
        status = (await run(engine, sh("true"))).status
    assert (status.reason, f"probe isolator's {hook}" in status.message) == ("launch_failed", True)


@pytest.mark.parametrize("hook", ["needs", "held"])
async def test_a_failing_plain_hook_fails_one_launch_and_the_queue_goes_on(site, monkeypatch, hook):
    async with site.engine() as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Probe, hook, lambda self, workload: 1 / 0)
            try:
                status = await launch(engine, sh("true"))
            except LaunchError as refusal:
                status = refusal.status
        assert status.reason == "launch_failed"
        assert "the probe isolator's" in status.message
        assert (await run(engine, sh("true"))).exit_code == 0


@pytest.mark.parametrize("hook", ["watch", "explain"])
async def test_a_verdict_with_an_unknown_reason_reaches_no_record(site, monkeypatch, caplog, hook):
    async def give(self, *arguments):
        return Verdict(reason="expired", message="too old")

    monkeypatch.setattr(Probe, hook, give)
    async with site.engine() as engine:
        status = await engine.wait((await launch(engine, sh("sleep 0.2; exit 3"))).id)
    assert f"the probe isolator's {hook} returned a Verdict" in caplog.text
    assert "expired" in caplog.text
    async with site.engine() as engine:
        assert await engine.status(status.id) == status
    assert (status.reason, status.exit_code) == ("exited", 3)


async def test_a_value_that_cannot_be_stored_fails_the_launch_for_good(site, monkeypatch):
    async def prepare(self, workload):
        self.state(workload)["lock"], workload.address = asyncio.Lock(), 5

    monkeypatch.setattr(Probe, "prepare", prepare)
    async with site.engine() as engine:
        status = await launch(engine, sh("true"))
    assert "probe isolator's prepare left a value" in status.message
    async with site.engine() as engine:
        assert await engine.status(status.id) == status


@pytest.mark.parametrize("action", ["raise", "cancel"])
@pytest.mark.parametrize("hook", BEFORE_THE_COMMAND)
async def test_a_failing_hook_fails_the_launch_and_leaves_nothing(
    site, gate, monkeypatch, hook, action
):
    async with site.engine(isolation="probe,peer") as engine:
        result = await run(engine, gate.spec("mark ran", isolators={"probe": {hook: action}}))
        assert result.status.reason == "launch_failed"
        assert f"the probe isolator's {hook}" in result.status.message
        assert (gate.marks, held(site), own_cgroups(site)) == ([], [], [])
        assert (await run(engine, sh("true"))).exit_code == 0


@pytest.mark.parametrize("hook", ["provision", "prepare", "isolate"])
async def test_a_stop_during_a_hook_cancels_it_and_leaves_nothing(site, gate, hook):
    reached = asyncio.Event()

    async def stall(name, each):
        if each == hook:
            reached.set()
            await asyncio.Event().wait()

    Probe.observer = stall
    async with site.engine() as engine:
        status = await engine.submit(parse_spec(gate.spec("mark ran")), id=new_id())
        await reached.wait()
        status = await engine.stop(status.id)
    assert (status.reason, status.exit_code, status.started) == ("stopped", None, None)
    assert (gate.marks, held(site), own_cgroups(site)) == ([], [], [])


@pytest.mark.parametrize("action", ["raise", "hang", "cancel"])
@pytest.mark.parametrize("hook", ["watch", "explain", "cleanup", "release"])
async def test_a_failing_hook_after_the_start_loses_no_code_and_leaves_nothing(site, hook, action):
    async with site.engine() as engine:
        result = await run(engine, sh("exit 3", isolators={"probe": {hook: action}}))
        assert (result.status.reason, result.exit_code) == ("exited", 3)
        await until_cleaned(site, engine)
        assert own_cgroups(site) == []


async def test_a_hook_that_ignores_cancellation_stalls_nobody_and_is_cleaned_up_later(site):
    may_return, first = asyncio.Event(), iter([True])

    async def resist(name, hook):
        if hook == "prepare" and next(first, False):
            while not may_return.is_set():
                with suppress(asyncio.CancelledError):
                    await may_return.wait()

    Probe.observer = resist
    async with site.engine() as engine:
        stuck = await launch(engine, sh("true"))
        assert "ignores its cancellation" in stuck.message
        assert (await run(engine, sh("true"))).exit_code == 0
        assert held(site) == [f"held-preparation-{stuck.id}", f"held-reservation-{stuck.id}"]
        await engine.remove(stuck.id, force=True)
        may_return.set()
        await until_cleaned(site, engine)


async def test_a_conflict_names_both_isolators(site):
    options = {"probe": {"env": {"A": "1"}}, "peer": {"env": {"A": "2"}}}
    async with site.engine(isolation="probe,peer") as engine:
        status = (await run(engine, sh("true", isolators=options))).status
    assert status.message == "the probe and peer isolators conflict over A in env"


async def test_an_isolator_is_off_unless_it_is_named(site):
    async with site.engine(isolation="") as engine:
        with pytest.raises(SpecError, match="'probe', which is not turned on"):
            await run(engine, sh("true", isolators={"probe": {}}))
        await run(engine, sh("true"))
    assert not (site.state_dir / "isolators/probe").exists()


@pytest.mark.parametrize(
    ("isolation", "cause"),
    [
        ("prob", "choose among: dependent, gpu/nvidia, peer, probe"),
        ("dependent", "requires 'probe'"),
    ],
)
async def test_bad_isolation_is_refused(site, isolation, cause):
    with pytest.raises(SettingsError, match=cause):
        async with site.engine(isolation=isolation):
            pytest.fail("the engine must not start")


@needs_uv
def test_the_example_isolator_installs_and_runs(site, monkeypatch):
    example = Path(__file__).parents[2] / "examples/scratch-isolator"
    target = site.path / "installed"
    install = ["pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target"]
    subprocess.run([UV, *install, target, example], check=True)
    monkeypatch.setenv("PYTHONPATH", str(target))
    site.settings["isolation"] = "example/scratch"
    script = 'echo "$SCRATCH"; df --output=size -m "$SCRATCH" | tail -1'
    spec = sh(script, isolators={"example/scratch": {"megabytes": 8}})
    assert site.cli("launch", site.spec_file(spec)).stdout.split() == ["/scratch", "8"]
