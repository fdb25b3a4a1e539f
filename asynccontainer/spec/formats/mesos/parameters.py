"""`docker.parameters`: flags of `docker run`, for those that a spec can say."""

import re
from collections.abc import Callable
from typing import Any

from asynccontainer.errors import SpecError
from asynccontainer.spec import fields, forms, paths, privileges, process, units
from asynccontainer.spec.cpusets import CPUSET
from asynccontainer.spec.formats.docker.mounts import Mounts
from asynccontainer.spec.formats.mesos.job import Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.gpus import GPUS
from asynccontainer.spec.network import DNS, HOSTS
from asynccontainer.spec.problems import Invalid, expected, show
from asynccontainer.spec.sysctls import SYSCTLS
from asynccontainer.spec.tmpfs import TMPFS


def _pair(text: str, separator: str = "=") -> dict[str, str]:
    name, found, value = text.partition(separator)
    if not found:
        raise expected(f'"NAME{separator}VALUE"', text)
    return {name: value}


def _limit(text: str) -> dict[str, object]:
    return {name: pair.split(":") if ":" in pair else pair for name, pair in _pair(text).items()}


def _device(text: str) -> list[str]:
    """Docker's long form, where it says no more than the short one."""
    path, *rest = text.split(":")
    if rest not in ([], [path], ["rwm"], ["rw"], [path, "rwm"], [path, "rw"]):
        raise Invalid("a device keeps its path, and is readable and writable; give the path alone")
    return [path]


def _listed(text: str) -> list[str]:
    return [text]


def _switch(text: str) -> bool:
    """A flag's truth, as Docker reads it."""
    if text.lower() not in ("", "1", "t", "true", "0", "f", "false"):
        raise expected('"true" or "false"', text)
    return text.lower() in ("", "1", "t", "true")


def _no_new_privileges(text: str) -> bool:
    if not (found := re.fullmatch(r"no-new-privileges(?:[=:](.+))?", text)):
        raise expected('"no-new-privileges", the only option that is supported', text)
    return _switch(found[1] or "")


def _volume(text: str) -> object:
    if text.startswith((".", "~")):
        raise expected("an absolute path or a volume's name as the source", text)
    (mounts := Mounts()).add_volume(text)
    return mounts.volumes


def _tmpfs(text: str) -> object:
    (mounts := Mounts()).add_tmpfs(text)
    return mounts.tmpfs


def _as_written(form: forms.Form) -> forms.Form:
    """A list's form that checks its items, but keeps them as people write them."""
    return forms.Form(lambda items, base: form.read(items, base) and tuple(items), {})


# Each flag's place in the spec, how its text is shaped for that place, and the place's form.
_FLAGS: dict[str, tuple[str, Callable[[str], object], forms.Form]] = {
    "add-host": ("hosts", lambda text: _pair(text, ":"), HOSTS),
    "cap-add": ("capabilities.add", _listed, privileges.CAPABILITY_NAMES),
    "cap-drop": ("capabilities.drop", _listed, privileges.CAPABILITY_NAMES),
    "cpu-shares": ("resources.cpu_shares", str, units.integer(2, 1 << 18)),
    "cpuset-cpus": ("resources.cpuset", str, CPUSET),
    "device": ("devices", _device, forms.list_of(paths.DEVICE)),
    "dns": ("dns", _listed, DNS),
    "entrypoint": ("entrypoint", lambda text: [text] if text else [], fields.ARGUMENTS),
    "env": ("env", _pair, fields.ENV),
    "gpus": ("resources.gpus", str, forms.Form(lambda v, base: GPUS.read(v, base) and v, {})),
    "group-add": ("groups", _listed, process.GROUPS),
    "hostname": ("hostname", str, fields.HOSTNAME),
    "init": ("init", _switch, forms.BOOLEAN),
    "ipc": ("ipc", str, forms.choice("private", "host")),
    "label": ("labels", lambda text: _pair(text if "=" in text else f"{text}="), fields.LABELS),
    "pids-limit": ("resources.pids", str, units.integer(2, 1 << 22)),
    "privileged": ("privileged", _switch, forms.BOOLEAN),
    "read-only": ("read_only", lambda text: text or "true", forms.BOOLEAN),
    "security-opt": ("no_new_privileges", _no_new_privileges, forms.BOOLEAN),
    "shm-size": ("resources.shm", str, units.size()),
    "stop-signal": ("stop_signal", str, process.STOP_SIGNAL),
    "sysctl": ("sysctls", _pair, SYSCTLS),
    "tmpfs": ("tmpfs", _tmpfs, _as_written(TMPFS)),
    "ulimit": ("rlimits", _limit, privileges.RLIMITS),
    "user": ("user", str, fields.USER),
    "volume": ("volumes", _volume, _as_written(paths.VOLUMES)),
    "workdir": ("workdir", str, paths.CONTAINER_PATH),
}
# Mesos heeds neither Docker's health checks nor its grace period, as it has its own.
_IDLE = (
    "health-cmd", "health-interval", "health-retries", "health-start-interval",
    "health-start-period", "health-timeout", "log-driver", "log-opt", "no-healthcheck", "rm",
    "stop-timeout",
)  # fmt: skip


def read_parameters(docker: Message, job: Job) -> None:
    """Apply `docker.parameters` to the job."""
    parameters = docker.children("parameters")
    has_gpus = job.resources.get("gpus") or any(each.get("key") == "gpus" for each in parameters)
    ipc = [each.get("value") for each in parameters if each.get("key") == "ipc"]
    # As in Docker, the host's /dev/shm keeps its size.
    idle = (*_IDLE, "shm-size") if ipc[-1:] == ["host"] else _IDLE
    for parameter in parameters:
        flag, text = parameter.need("key"), parameter.get("value", forms.TEXT, "")
        if (flag, text) == ("runtime", "nvidia") and not has_gpus:
            raise parameter.fault('a runtime grants no GPU here; ask for a number of "gpus"')
        if flag in idle or (flag, text) == ("runtime", "nvidia"):
            parameter.ignore_whole(flag.replace("-", "_"))
            continue
        if flag not in _FLAGS:
            cause = f"the parameter {show(flag)} is not supported; remove it, or use one of "
            raise parameter.fault(cause + ", ".join(_FLAGS), "key")
        place, shape, form = _FLAGS[flag]
        try:
            value = form.read(shape(text), parameter.base)
        except Invalid as problem:
            raise parameter.fault(problem.cause, "value") from None
        except SpecError as error:
            raise parameter.fault(str(error), "value") from None
        if flag == "env":
            job.override_env(value)
        elif flag == "privileged":
            job.set_privileged(value)
        # As on Mesos' command line for Docker, a shell command's own entrypoint comes last.
        elif flag != "entrypoint" or not job.uses_shell:
            _put(job.fields, place, value)


def _put(spec: dict[str, Any], place: str, value: Any) -> None:
    *outer, key = place.split(".")
    for step in outer:
        spec = spec.setdefault(step, {})
    if isinstance(value, dict):
        spec.setdefault(key, {}).update(value)
    elif isinstance(value, tuple) and key != "entrypoint":
        spec.setdefault(key, []).extend(value)
    else:
        spec[key] = value
