"""The namespaces that every container gets, and its host name."""

import os

from asynccontainer.isolators.base import Isolator, Workload
from asynccontainer.isolators.sysctls import sysctls_of
from asynccontainer.runtime.plan import LaunchPlan


class NamespaceIsolator(Isolator):
    """Gives a container its namespaces, other than the network's, its host name and its sysctls."""

    name = "namespaces"

    async def prepare(self, workload: Workload) -> LaunchPlan:
        name, sysctls = hostname(workload), sysctls_of(workload.spec)
        if workload.spec.ipc == "host":
            return LaunchPlan(
                namespaces=("mount", "pid", "uts", "cgroup"), hostname=name, sysctls=sysctls
            )
        return LaunchPlan(
            namespaces=("mount", "pid", "ipc", "uts", "cgroup"), hostname=name, sysctls=sysctls
        )


def hostname(workload: Workload) -> str:
    """The container's host name."""
    spec = workload.spec
    return spec.hostname or (os.uname().nodename if spec.network == "host" else workload.id)
