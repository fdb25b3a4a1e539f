"""The command, and the environment, directory and user that it starts with."""

from asynccontainer.images.chown_layers import has_single_id
from asynccontainer.isolators.base import Isolator, Workload
from asynccontainer.isolators.namespaces import hostname
from asynccontainer.isolators.plans import id_map_of
from asynccontainer.runtime.plan import DEFAULT_WINDOW, LaunchPlan
from asynccontainer.spec.process import needs_init, signal_number

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ProcessIsolator(Isolator):
    """Puts the command, its environment, its user and its terminal into the plan."""

    name = "process"

    async def prepare(self, workload: Workload) -> LaunchPlan:
        spec = workload.spec
        command = [*(spec.entrypoint or ()), *(spec.command or ())]
        return LaunchPlan(
            command=command,
            is_pid_1=not needs_init(spec.init, command[0]),
            base_env={"PATH": _PATH, "HOSTNAME": hostname(workload), **spec.env},
            argv0=spec.argv0,
            workdir=spec.workdir or spec.default_workdir or spec.sandbox,
            user=spec.user,
            groups=spec.groups,
            terminal=DEFAULT_WINDOW if spec.tty else None,
            has_input=spec.stdin,
            single_id=has_single_id(spec, workload.principal),
            id_map=id_map_of(workload.principal),
            stop_signal=signal_number(spec.stop_signal or "") or workload.stop_signal,
            stop_grace=spec.stop_grace,
        )
