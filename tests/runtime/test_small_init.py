import os
import signal
import subprocess

import pytest

from asynccontainer.runtime.init import small_init
from tests.support.site import launch, run

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="it is x86-64 code")


def test_the_bytes_are_what_their_source_assembles_to(tmp_path):
    rows = [line.split("|") for line in small_init.X86_64.strip("\n").splitlines()]
    (tmp_path / "a.s").write_text(".intel_syntax noprefix\n" + "".join(f"{b}\n" for _, b in rows))
    subprocess.run("cc -c a.s && objcopy -O binary -j .text a.o a", shell=True, cwd=tmp_path)
    assert (tmp_path / "a").read_bytes().hex() == "".join(code.strip() for code, _ in rows)


@pytest.mark.parametrize("user", ["root", "nobody"])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 9), (signal.SIGTERM, 143)])
async def test_it_reaps_forwards_and_reports(site, gate, user, number, code):
    script = """
        trap 'exit 9' USR1
        until grep -q '^VmSize:[[:space:]]*[0-9]\\{1,3\\} kB' /proc/1/status; do :; done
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
