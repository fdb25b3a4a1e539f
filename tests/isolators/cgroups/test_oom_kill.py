"""What ends when the kernel kills for memory."""

import pytest

from asynccontainer import Containerizer
from tests.support.site import sh

pytestmark = pytest.mark.needs_cgroup("memory")

CAPPED = {"resources": {"memory": "64M"}}
HOG = "tail /dev/zero"


@pytest.fixture
async def engine(site):
    async with Containerizer(**site.settings) as engine:
        yield engine


async def first_line(box):
    lines = box.logs(follow=True)
    await anext(lines)
    await lines.aclose()


@pytest.mark.parametrize("oom_kill", ["container", "process"])
async def test_an_exec_that_overruns_ends_alone_though_the_command_is_larger(engine, oom_kill):
    script = "head -c 36M /dev/zero | tail | { head -c 1; read _ </dev/fd/3; exit 4; }"
    spec = sh(f"exec 3<&0; {script}", stdin=True, oom_kill=oom_kill, **CAPPED)
    async with engine.open(spec) as box:
        await first_line(box)
        for command in (f"exec {HOG}", f"{HOG}; {HOG}; true"):
            assert (await box.exec(command)).status.reason == "oom"
        assert (await box.exec("kill -9 $$")).status.reason == "signaled"
        assert (await box.exec("cat /proc/[0-9]*/comm")).stdout.split().count(b"tail") == 1
        await box.update(memory="80M")
        await box.write_stdin("\n")
        status = await box.wait()
    assert (status.reason, status.exit_code, status.message) == ("exited", 4, None)


async def test_a_childs_overrun_ends_the_container_during_and_after_an_exec(engine):
    spec = sh(f"read _; {HOG}; sleep 600", stdin=True, **CAPPED)
    async with engine.open(spec) as box:
        assert (await box.exec(f"exec {HOG}")).status.reason == "oom"
        await box.write_stdin("\n")
        assert (await box.wait()).reason == "oom"
    async with engine.open(spec) as box, box.spawn("echo; exec sleep 600") as bystander:
        await anext(bystander)
        await box.write_stdin("\n")
        assert (await box.wait()).reason == "oom"


async def test_with_process_the_reason_is_oom_only_if_the_command_dies_of_it(engine):
    fields = {"oom_kill": "process", **CAPPED}
    result = await engine.run(sh(f"{HOG}; echo $?", **fields))
    assert (result.stdout, result.exit_code, result.status.reason) == (b"137\n", 0, "exited")
    assert "lack of memory" in result.status.message
    assert (await engine.run(sh(f"exec {HOG}", **fields))).status.reason == "oom"
    async with engine.open(sh(f"{HOG} 2>&-; echo; sleep 600", **fields)) as box:
        await first_line(box)
        await box.kill()
        assert (await box.wait()).reason == "signaled"
