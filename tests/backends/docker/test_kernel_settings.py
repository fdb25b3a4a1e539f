"""Sysctls and CPUs of a container that Docker runs."""

import os

from tests.backends.docker.test_daemon import DOCKER
from tests.support.site import run, sh


async def test_docker_takes_sysctls_and_cpus(dockerd, site):
    cpu = max(os.sched_getaffinity(0))
    spec = sh(
        "cat /proc/sys/net/core/somaxconn; grep Cpus_allowed_list /proc/self/status",
        **DOCKER,
        sysctls={"net.core.somaxconn": 77},
        resources={"cpuset": cpu, "cpu_shares": 512},
    )
    async with site.engine() as engine:
        result = await run(engine, spec)
    assert result.stdout == f"77\nCpus_allowed_list:\t{cpu}\n".encode(), result.status
