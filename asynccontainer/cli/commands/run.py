"""`run` and `create`: `launch`, from Docker's flags."""

import json
import os
from types import SimpleNamespace
from typing import Any

from asynccontainer.cli.commands.launch import launch_spec
from asynccontainer.cli.display import output
from asynccontainer.client.blocking import Client
from asynccontainer.client.state_directory import StateDirectory
from asynccontainer.errors import SpecError
from asynccontainer.settings.places import lasting_dir, usual_state_dir
from asynccontainer.spec.formats.docker import flags
from asynccontainer.spec.formats.docker.mounts import Mounts

# The fields whose flag has another name.
_FLAGS = {
    "image": "IMAGE",
    "command": "COMMAND",
    "volumes": "-v or --mount",
    "devices": "--device",
    "ports": "-p",
    "hosts": "--add-host",
    "rlimits": "--ulimit",
    "labels": "--label",
    "groups": "--group-add",
    "seccomp": "--security-opt",
    "capabilities.add": "--cap-add",
    "capabilities.drop": "--cap-drop",
    "stop_grace": "--stop-timeout",
    "log_limit": "--log-opt max-size",
    "isolators": "--isolator",
    "resources.disk": "--storage-opt size",
    "resources.cpuset": "--cpuset-cpus",
    "sysctls": "--sysctl",
    "resources.shm": "--shm-size",
    "resources.pids": "--pids-limit",
}


class HostMounts(Mounts):
    """Mounts whose sources this user creates. `state_dir` is None unless the user chose one."""

    def __init__(self, state_dir: str | None) -> None:
        super().__init__(self._locate)
        self._state_dir = state_dir
        self._named: set[str] = set()

    def make_missing(self) -> None:
        """Create the sources that do not exist yet."""
        for path in self.missing:
            try:
                if path in self._named:
                    self._make_named(path)
                else:
                    os.makedirs(path, exist_ok=True)
            except OSError as error:
                raise SpecError(f"cannot make the volume {path!r}: {error.strerror}") from None

    def _make_named(self, path: str) -> None:
        volumes = os.path.dirname(path)
        if (above := os.path.dirname(volumes)) == (self._state_dir or usual_state_dir()):
            os.close(StateDirectory(above).open_gate())
        else:
            os.makedirs(above, 0o700, exist_ok=True)
        os.makedirs(volumes, 0o700, exist_ok=True)
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o777)  # For any user of a container. On the host, its parent guards it.

    def _locate(self, name: str) -> str:
        path = _volume_directory(name, self._state_dir)
        self._named.add(path)
        return path


def create(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    """The `create` command."""
    arguments.detach = True
    return run(arguments, settings, start=False)


def run(arguments: SimpleNamespace, settings: dict[str, str], *, start: bool = True) -> int:
    """The `run` command."""
    mounts = HostMounts(settings.get("state_dir"))
    spec = flags.build(arguments, mounts, output.note)
    # The check is slow to import, so where a bad line can do no harm it is left to the agent.
    if arguments.print_spec or mounts.missing:
        check(spec, mounts)
    else:
        Client(settings).start_unless(lambda: check(spec, mounts))
    if arguments.print_spec:
        output.write_json(spec)
        for path in mounts.missing:
            output.note(f"make the directory {path} before you launch this spec")
        return 0
    mounts.make_missing()
    try:
        return launch_spec(
            json.dumps(spec).encode(),
            settings,
            base=os.getcwd(),
            origin="the flags",
            detach=arguments.detach,
            rm=arguments.rm,
            quiet=arguments.quiet,
            interactive=arguments.interactive,
            tty=arguments.tty,
            start=start,
        )
    except SpecError:
        check(spec, mounts)
        raise


def check(spec: dict[str, Any], mounts: Mounts) -> None:
    """Raise what is wrong with the spec, in terms of flags. `mounts.missing` need not exist."""
    from asynccontainer.spec import parse_spec
    from asynccontainer.spec.problems import Invalid

    volumes = [
        volume | {"source": "/"} if volume["source"] in mounts.missing else volume
        for volume in mounts.volumes
    ]
    try:
        parse_spec(spec | {"volumes": volumes})
    except SpecError as error:
        if not isinstance(problem := error.__context__, Invalid) or not problem.place:
            raise
        depth = 2 if problem.place[0] in ("resources", "capabilities") else 1
        steps, problem.place = [str(step) for step in problem.place[:depth]], ()
        flag = _FLAGS.get(".".join(steps), f"--{steps[-1].replace('_', '-')}")
        raise problem.as_error(f"{flag}: ") from None


def _volume_directory(name: str, state_dir: str | None) -> str:
    """A volume's directory, which must outlast a Slurm step's state and a host's /var/tmp."""
    in_state = os.path.join(state_dir or usual_state_dir(), "volumes", name)
    lasting = os.path.join(lasting_dir(), "volumes", name)
    if state_dir or in_state == lasting:
        return in_state
    if os.path.lexists(lasting):
        return lasting
    if not _can_make(lasting):
        remedy = "set XDG_STATE_HOME to a directory that lasts"
    elif os.path.lexists(in_state):  # A container may be writing to it, so we cannot move it.
        remedy = f"while no container uses it, move it to {lasting}"
    else:
        return lasting
    output.note(f"the volume {name} is in {in_state}, where hosts delete old files; {remedy}")
    return in_state


def _can_make(path: str) -> bool:
    while os.path.isabs(path) and not os.path.exists(path):
        path = os.path.dirname(path)
    return os.path.isabs(path) and os.access(path, os.W_OK)
