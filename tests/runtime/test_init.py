import os
import signal

import pytest

from tests.support.site import launch, run


@pytest.mark.parametrize("user", ["root", "nobody"])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 9), (signal.SIGTERM, 143)])
async def test_init_reaps_orphans_forwards_signals_and_reports_the_exit(
    site, gate, user, number, code
):
    script = """
        trap 'exit 9' USR1
        orphan=$(true & echo $!); while [ -e /proc/$orphan ]; do :; done
        readlink /proc/1/exe && exit 1
        echo ready; sleep 600 & wait
    """
    async with site.engine() as engine:
        status = await launch(engine, gate.spec(script, user=user))
        async for _ in engine.logs(status.id, follow=True):
            os.kill(status.pid, number)
        status = await engine.wait(status.id)
    assert (status.exit_code, status.signal) == (code, number if code > 128 else None)


@pytest.mark.parametrize("fsize", [0, 200])
async def test_a_tiny_limit_on_file_size_spares_a_command_that_writes_nothing(site, fsize):
    async with site.engine() as engine:
        result = await run(engine, {"command": ["sleep", "0.3"], "rlimits": {"fsize": fsize}})
    assert result.exit_code == 0
