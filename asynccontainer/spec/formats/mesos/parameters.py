"""`docker.parameters`: flags of `docker run`, for those that a spec can say."""

from collections.abc import Callable
from typing import Any

from asynccontainer.spec import fields, forms, paths, privileges, units
from asynccontainer.spec.formats.mesos.job import Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.gpus import GPUS
from asynccontainer.spec.network import DNS, HOSTS
from asynccontainer.spec.problems import Invalid, expected, show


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


# Each flag's place in the spec, how its text is shaped for that place, and the place's form.
_FLAGS: dict[str, tuple[str, Callable[[str], object], forms.Form]] = {
    "add-host": ("hosts", lambda text: _pair(text, ":"), HOSTS),
    "cap-add": ("capabilities.add", _listed, privileges.CAPABILITY_NAMES),
    "cap-drop": ("capabilities.drop", _listed, privileges.CAPABILITY_NAMES),
    "device": ("devices", _device, forms.list_of(paths.DEVICE)),
    "dns": ("dns", _listed, DNS),
    "entrypoint": ("entrypoint", lambda text: [text] if text else [], fields.ARGUMENTS),
    "env": ("env", _pair, fields.ENV),
    "gpus": ("resources.gpus", str, forms.Form(lambda v, base: GPUS.read(v, base) and v, {})),
    "hostname": ("hostname", str, fields.HOSTNAME),
    "ipc": ("ipc", str, forms.choice("private", "host")),
    "label": ("labels", lambda text: _pair(text if "=" in text else f"{text}="), fields.LABELS),
    "pids-limit": ("resources.pids", str, units.integer(2, 1 << 22)),
    "read-only": ("read_only", lambda text: text or "true", forms.BOOLEAN),
    "shm-size": ("resources.shm", str, units.size()),
    "ulimit": ("rlimits", _limit, privileges.RLIMITS),
    "user": ("user", str, fields.USER),
    "workdir": ("workdir", str, paths.CONTAINER_PATH),
}
_IDLE = ("init", "log-driver", "log-opt", "rm")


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
        if flag == "env":
            job.override_env(value)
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
