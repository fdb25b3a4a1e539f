"""Updating containers of a real dockerd."""

import pytest

from asynccontainer import Error
from tests.backends.docker.test_daemon import DOCKER
from tests.isolators.cgroups.inspection import MIB
from tests.support.site import first_output, launch, output, sh

pytestmark = pytest.mark.anyio

CAPS = "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"


async def test_docker_takes_new_caps_but_none_below_what_is_in_use(dockerd, site):
    hold = "dd if=/dev/zero of=/dev/shm/held bs=1M count=48 2>/dev/null"
    script = f"trap '({CAPS}) 2>/dev/null' TERM; {hold}; echo held; sleep 600 & wait"
    async with site.engine() as engine:
        job = await launch(engine, sh(script, **DOCKER))
        await first_output(engine, job.id)
        await engine.update(job.id, {"memory": "96M"})
        await engine.update(job.id, {"memory": "128M", "cpus": 0.5})
        with pytest.raises(Error, match=r"cannot lower resources\.memory to 16 MiB"):
            await engine.update(job.id, {"memory": "16M", "cpus": 1})
        await engine.update(job.id, {"timeout": 0.001})
        assert (await output(engine, job.id)).split()[1:3] == [b"%d" % (128 * MIB), b"50000"]
        assert (await engine.wait(job.id)).reason == "timeout"
