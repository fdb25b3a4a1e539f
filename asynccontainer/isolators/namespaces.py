"""The namespaces that every container gets, and its host name."""

import os

from asynccontainer.isolators.base import Isolator, Workload
from asynccontainer.runtime.plan import LaunchPlan


class NamespaceIsolator(Isolator):
    """Gives a container its namespaces, other than the network's, and its host name."""

    name = "namespaces"

    async def prepare(self, workload: Workload) -> LaunchPlan:
        name = hostname(workload)
        if workload.spec.ipc == "host":
            return LaunchPlan(namespaces=("mount", "pid", "uts", "cgroup"), hostname=name)
        return LaunchPlan(namespaces=("mount", "pid", "ipc", "uts", "cgroup"), hostname=name)


def hostname(workload: Workload) -> str:
    """The container's host name."""
    spec = workload.spec
    return spec.hostname or (os.uname().nodename if spec.network == "host" else workload.id)
