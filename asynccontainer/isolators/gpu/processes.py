"""Which container a process on a GPU belongs to."""

from asynccontainer.gpu.health.external_processes import lineage
from asynccontainer.isolators.base import Workload
from asynccontainer.linux.process import pid_namespace


def runs_in(pid: int, workload: Workload) -> bool:
    """Whether the process is seen to be that container's."""
    # Beside Docker, `workload.pid` is a shim in the host's pid namespace.
    init = workload.pid if workload.spec.containerizer == "native" else workload.init_pid
    if init is None:
        return False
    # An exec is no descendant of pid 1, and a descendant may have a pid namespace of its own.
    namespace = pid_namespace(init)
    return any(
        each == init or (namespace and pid_namespace(each) == namespace) for each in lineage(pid)
    )
