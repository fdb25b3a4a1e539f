"""A result never passes for more than it is."""

import asyncio
import pickle

import pytest

from asynccontainer import LaunchError, NotFoundError, OutputLimitError
from asynccontainer.api import collecting
from asynccontainer.api.session import Claim

IDLE = {"command": ["sleep", "600"]}
POLITE = "trap 'exit 0' TERM; sleep 600 & wait"


async def test_output_past_the_default_cap_is_an_error_that_holds_the_result(engine):
    flood = f"head -c {collecting.MAX_OUTPUT + 1} /dev/zero; echo end >&2; exit 3"
    with pytest.raises(OutputLimitError, match="max_output") as caught:
        await engine.run({"command": flood})
    result = caught.value.result
    assert (result.exit_code, result.stderr, result.truncated) == (3, b"end\n", True)
    assert len(result.stdout) == 128 << 20
    assert len(repr(caught.value)) < 300


async def test_exec_and_spawn_cut_output_only_when_asked_to(engine, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_OUTPUT", 4)
    async with engine.open(IDLE) as box:
        assert (await box.exec("printf 1234")).stdout == b"1234"
        assert (await box.exec("printf 12345", max_output=4)).truncated
        assert (await box.exec("printf 12345", max_output=5)).stdout == b"12345"
        with pytest.raises(OutputLimitError) as caught:
            await box.exec("printf 12345 >&2")
        async with box.spawn("printf 12345") as process:
            with pytest.raises(OutputLimitError):
                await process.wait()
    caught.value.add_note("a note")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.result.stderr, copy.__notes__) == (b"1234", ["a note"])


async def test_a_timeout_is_124_even_if_the_command_then_exits_with_0(engine):
    result = await engine.run({"command": POLITE, "timeout": 1})
    assert (result.exit_code, result.status.reason, result.status.exit_code) == (124, "timeout", 0)


@pytest.mark.needs_cgroup("memory")
@pytest.mark.parametrize("command", ["exec tail /dev/zero", "tail /dev/zero; true"])
async def test_an_exec_that_overruns_the_memory_cap_says_so(engine, command):
    async with engine.open(IDLE | {"resources": {"memory": "64M"}}) as box:
        assert (await box.exec("kill -KILL $$")).status.reason == "signaled"
        result = await box.exec(command)
    assert (result.status.reason, result.exit_code) == ("oom", 137)


async def test_a_run_that_somebody_removes_gives_its_end(engine, gate):
    call = asyncio.create_task(engine.run(gate.spec("hold up; sleep 600", "up", name="job")))
    await asyncio.to_thread(gate.open, "up")
    await (await engine.get("job")).remove(force=True)
    result = await call
    assert (result.exit_code, result.status.reason, result.status.signal) == (137, "stopped", 9)


@pytest.mark.needs_cgroup("cpu")
async def test_a_removal_before_the_first_read_is_never_a_success(site, way_in, monkeypatch):
    accepted = Claim.accepted

    async def accept_and_remove(claim):
        await accepted(claim)
        box = await engine.get(claim.id)
        if (await box.status()).name == "quick":
            await box.wait()
        await box.remove(force=True)

    async with way_in(**site.settings, resources="cpus:1") as engine:
        await engine.launch(IDLE | {"resources": {"cpus": 1}})
        monkeypatch.setattr(Claim, "accepted", accept_and_remove)
        with pytest.raises(NotFoundError, match="before its output"):
            await engine.run({"command": "echo lost", "name": "quick"})
        for call in (engine.run, engine.launch, lambda spec: engine.open(spec).__aenter__()):
            with pytest.raises(LaunchError) as caught:
                await call(IDLE | {"resources": {"cpus": 1}})
            assert caught.value.status.reason == "stopped"


@pytest.mark.parametrize("shell", [["bash", "--norc"], ["sh", "-c", "cat; cat; exec bash --norc"]])
@pytest.mark.parametrize("end", ["\n", ""])
async def test_an_interactive_shell_sees_the_end_of_its_input(engine, shell, end):
    result = await engine.run({"command": shell, "tty": True}, stdin="echo $((6 * 7))" + end)
    assert result.exit_code == 0
    assert (b"42\r\n" in result.stdout) == (shell[0] == "bash")
