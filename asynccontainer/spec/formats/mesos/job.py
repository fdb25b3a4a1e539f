"""The spec that a task or an app becomes, and the rules that the two formats share."""

import math
from pathlib import PurePosixPath
from typing import Any

import msgspec

from asynccontainer.spec import fields, forms, units
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.forms import BOOLEAN, TEXT, Form, choice
from asynccontainer.spec.problems import Invalid, expected
from asynccontainer.spec.sandbox import FETCHES

SANDBOX = "/mnt/mesos/sandbox"
INSTANCE = "{instance}"  # In a volume's name, this stands for the instance's number.

LOG_IN = "leave it out, and use `asynccontainer login`"

AMOUNT = units.number(0, 10**9)
GPU_COUNT = units.integer(0, 1024)
PORT = units.integer(0, 65535)
PROTOCOLS = choice("tcp", "udp", "udp,tcp", "tcp,udp").then(lambda text: sorted(text.split(",")))

# Mesos' own floors, and its executors' seconds from SIGTERM to SIGKILL.
_LEAST_CPUS, _LEAST_MEM = 0.01, 32
_GRACE, _DOCKER_GRACE = 3, 0


def check_grace(seconds: float) -> object:
    """A grace period in seconds, checked as the spec's `stop_grace` is."""
    return units.duration(may_be_zero=True).read(seconds, None)


def limit_above(request: float) -> Form:
    """The form of a resource limit, which is unlimited or at least the request."""

    def read(value: object) -> object:
        if value == math.inf or value in ("unlimited", "Infinity", "inf"):
            return math.inf
        # A request may be a sum of parts, such as 0.1 + 0.2.
        if (limit := AMOUNT.read(value, None)) < request and not math.isclose(limit, request):
            raise expected(f"no less than the {request:g} that is requested", value)
        return limit

    return forms.plain(read)


class Job:
    """The spec that is being built from a job file. `fields` are as people write them."""

    def __init__(self, *, is_docker: bool) -> None:
        self.is_docker = is_docker
        self.env = {"MESOS_SANDBOX": SANDBOX}
        self.resources: dict[str, object] = {}
        self.ports: list[dict[str, Any]] = []
        self.fields: dict[str, Any] = {
            "containerizer": "docker" if is_docker else "native",
            "resources": self.resources,
            "sandbox": SANDBOX,
            "stop_grace": _DOCKER_GRACE if is_docker else _GRACE,
            "ports": self.ports,
            "env": self.env,
        }
        self.set("default_workdir", "/" if is_docker else None)
        self.docker = Message({}, None)
        self.uses_shell = False
        self.instances = 1
        self.persistent: dict[PurePosixPath, str] = {}  # Volumes' names, by mount point.
        self.task_id_prefix: str | None = None

    @property
    def has_image(self) -> bool:
        """Whether the job runs in an image."""
        return "image" in self.fields

    def set(self, key: str, value: object) -> None:
        """Set a field of the spec, unless the value is None."""
        if value is not None:
            self.fields[key] = value

    def instance(self, number: int) -> dict[str, Any]:
        """The spec of one instance, counted from 1."""
        spec = {key: self.fields[key] for key in self.fields if self.fields[key] or key != "ports"}
        if self.task_id_prefix:
            spec["env"] = {"MESOS_TASK_ID": f"{self.task_id_prefix}.instance-{number}"} | self.env
        if self.instances > 1:
            spec["name"] += f"-{number}"
        if self.persistent:
            spec["volumes"] = [
                each | {"volume": each["volume"].replace(INSTANCE, str(number))}
                if "volume" in each
                else each
                for each in spec["volumes"]
            ]
        if self.has_image and spec["containerizer"] == "native":
            spec.setdefault("health", False)  # Mesos never runs an image's own check.
        return spec

    def pull_always(self, always: bool | None) -> None:
        """Pull the image at every launch, if `always`."""
        self.set("pull", "always" if always else None)

    def set_privileged(self, is_privileged: bool | None) -> None:
        """Make the job privileged, and then native, since Docker would give it every GPU."""
        if is_privileged:
            self.fields |= {"privileged": True, "containerizer": "native"}

    def cap(self, cpus: float, mem: float, gpus: int) -> None:
        """Set the resources. `mem` is in MiB, and 0 or infinity means no limit."""
        if 0 < cpus < math.inf:
            self.resources["cpus"] = max(round(cpus, 3), _LEAST_CPUS)
        if 0 < mem < math.inf:
            self.resources["memory"] = f"{math.ceil(max(mem, _LEAST_MEM))}M"
        if gpus:
            self.resources["gpus"] = gpus

    def run_shell(self, script: str) -> None:
        """Set a command with `shell` true."""
        self.uses_shell = True
        self._run_alone("/bin/sh", "-c", script)

    def run(self, value: str | None, arguments: tuple[str, ...]) -> None:
        """Set a command with `shell` false."""
        if self.is_docker:
            self.set("command", [*([value] if value else []), *arguments] or None)
        elif value:
            self._run_alone(value, *arguments[1:])
            if arguments and arguments[0] != value:
                self.set("argv0", arguments[0])
        elif arguments:
            self.fields |= {"command": list(arguments), "keep_program": True}

    def _run_alone(self, *command: str) -> None:
        self.set("entrypoint", [] if self.has_image else None)
        self.set("command", list(command))

    def read_user(self, holder: Message) -> None:
        """Read `user`. Mesos never gives it to Docker, and otherwise ignores an image's user."""
        if self.is_docker:
            holder.ignore("user")
        else:
            self.set("user", holder.get("user", fields.USER, "0" if self.has_image else None))

    def override_env(self, env: dict[str, str]) -> None:
        """Set environment variables, in place of any that would name a port."""
        self.env.update(env)
        for port in self.ports:
            port["env"] = [name for name in port["env"] if name not in env]
            if not port["env"] and self.fields["network"] == "bridge":
                port["container"] = port["container"] or port["host"]
        self.ports[:] = [port for port in self.ports if port["env"] or port["container"]]

    def publish(self, host: int, container: int, protocol: str, env: tuple[str, ...] = ()) -> None:
        """Publish a port. `env` names the environment variables that get the host's port."""
        port = {"host": host, "container": container, "protocol": protocol, "env": list(env)}
        # Mesos publishes on every address.
        self.ports.append({"address": "0.0.0.0", **port})

    def read_ipc(self, holder: Message, mode_key: str, size_key: str) -> None:
        """Read the IPC mode and the size of /dev/shm."""
        if holder.get(mode_key, choice("PRIVATE", "SHARE_PARENT")) == "SHARE_PARENT":
            holder.refuse(size_key, "the host's /dev/shm has its own size, so leave it out")
            self.set("ipc", "host")
        if size := holder.get(size_key, units.integer(0, 10**9)):
            self.resources["shm"] = f"{size}M"

    def read_seccomp(self, seccomp: Message, name_key: str) -> None:
        """Read the seccomp settings, of which only `unconfined` is supported."""
        seccomp.refuse(name_key, 'convert the file without it, and give the spec "seccomp": PATH')
        self.set("seccomp", "unconfined" if seccomp.get("unconfined", BOOLEAN) else None)

    def read_fetch(self, item: Message, uri_key: str, file_key: str) -> None:
        """Read a file to fetch, with its options."""
        if item.get("cache", BOOLEAN):
            item.ignore("cache")
        fetch = {key: item.get(key, BOOLEAN) for key in ("extract", "executable")}
        fetch |= {"uri": item.need(uri_key), "output_file": item.get(file_key, TEXT) or None}
        self.add_fetch(item, fetch)

    def add_fetch(self, holder: Message, fetch: dict[str, object], *steps: str | int) -> None:
        """Add a file to fetch, which stands at `steps` from `holder`."""
        first = Form(lambda value, base: first_of(FETCHES, value, base), {})
        checked = msgspec.structs.asdict(holder.check(fetch, first, *steps))
        self.fields.setdefault("fetch", []).append(checked)


def first_of(list_form: Form, value: object, base: Any = None) -> Any:
    """One item of a list of the spec's. Its place there would mean nothing in the job file."""
    try:
        return list_form.read([value], base)[0]
    except Invalid as problem:
        raise Invalid(problem.cause) from None
