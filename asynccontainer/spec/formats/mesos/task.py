"""A Mesos `TaskInfo`, as `mesos-execute --task` takes it."""

import binascii
import re

from asynccontainer.spec import fields, forms, privileges, units
from asynccontainer.spec.formats.mesos import job as jobs
from asynccontainer.spec.formats.mesos.health import read_task_check
from asynccontainer.spec.formats.mesos.job import Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.formats.mesos.parameters import read_parameters
from asynccontainer.spec.formats.mesos.volumes import read_task_disk, read_task_volumes
from asynccontainer.spec.forms import BOOLEAN, TEXT, choice
from asynccontainer.spec.images import IMAGE
from asynccontainer.spec.problems import show

_NANOSECONDS = units.integer(0, units.MAX_INT64).then(lambda count: count / 1e9)
_RLIMIT = units.integer(0, (1 << 64) - 1).then(lambda n: "unlimited" if n > units.MAX_INT64 else n)
# The names that agents usually give their bridge. Any other is a network that we do not have.
_BRIDGES = ("mesos-bridge", "bridge")
_MISSPELLINGS = {"cpu": "cpus", "gpu": "gpus", "memory": "mem"}


def read_task(task: Message) -> Job:
    """The job that a Mesos task describes."""
    task.refuse("executor", 'a custom executor needs a Mesos agent, so give a "command"')
    task.ignore("data", "discovery", "check")
    for key in ("agent_id", "slave_id"):
        if task.child(key).get("value", TEXT):
            task.ignore(key)
    container = task.child("container")
    kind = container.need("type", choice("MESOS", "DOCKER")) if container else "MESOS"
    job = Job(is_docker=kind == "DOCKER")
    id = task.child("task_id").get("value", TEXT)
    if id:
        job.env["MESOS_TASK_ID"] = id
    # A task's name is free text.
    name = re.sub(r"[^\w.+=@-]+", "-", task.get("name", TEXT) or id or "")
    job.set("name", name.lstrip("-.")[:128] or None)
    _read_resources(task, job)
    _read_container(container, job)
    _read_command(task, job)
    read_task_check(task, job)
    if job.is_docker:
        read_parameters(job.docker, job)
    for label in task.child("labels").children("labels"):
        pair = {label.need("key"): label.get("value", TEXT, "")}
        job.fields.setdefault("labels", {}).update(label.check(pair, fields.LABELS))
    if grace := task.child("kill_policy").child("grace_period"):
        job.set("stop_grace", grace.need("nanoseconds", _NANOSECONDS.then(jobs.check_grace)))
    if limit := task.child("max_completion_time"):
        job.set("timeout", limit.need("nanoseconds", _NANOSECONDS.then(_check_deadline)))
    return job


def _check_deadline(seconds: float) -> object:
    return units.duration(may_be_zero=False).read(max(seconds, 0.001), None)


def _read_resources(task: Message, job: Job) -> None:
    amounts = {"cpus": 0.0, "mem": 0.0, "gpus": 0.0}
    for resource in task.children("resources"):
        name = resource.need("name")
        if name == "disk":
            read_task_disk(resource, job)
        if name in _MISSPELLINGS:
            raise resource.fault(
                f"unknown resource; did you mean {show(_MISSPELLINGS[name])}?", "name"
            )
        if name not in amounts:
            resource.ignore_whole(name)
            continue
        resource.get("type", choice("SCALAR"))
        form = jobs.GPU_COUNT if name == "gpus" else jobs.AMOUNT
        # One resource may come in parts, each from another role.
        amounts[name] += resource.child("scalar").need("value", form)
        if resource.get("role", TEXT, "*") != "*":
            resource.ignore("role")
        resource.ignore("allocation_info", "reservation", "reservations", "provider_id")
        resource.ignore("revocable", "shared")
    limits = task.child("limits")
    for name in ("cpus", "mem"):
        if limit := limits.child(name):
            amounts[name] = limit.need("value", jobs.limit_above(amounts[name]))
    job.cap(amounts["cpus"], amounts["mem"], int(amounts["gpus"]))


def _read_command(task: Message, job: Job) -> None:
    if not task.has("command"):
        raise task.fault('"command" is missing; {"shell": false} runs the image\'s own')
    command = task.child("command")
    value, arguments = command.get("value", TEXT), command.get("arguments", fields.ARGUMENTS, ())
    if command.get("shell", BOOLEAN, True):
        if not value:
            raise command.fault('"shell" is true by default, and needs a "value"; add one of them')
        command.ignore("arguments")
        job.run_shell(value)
    elif value or job.has_image:
        job.run(value, arguments)
    else:
        raise command.fault('without an image, "value" must name the program; add it')
    job.read_user(command)
    for variable in command.child("environment").children("variables"):
        pair = {variable.need("name"): _value_of(variable)}
        job.env.update(variable.check(pair, fields.ENV))
    for uri in command.children("uris"):
        job.read_fetch(uri, "value", "output_file")


def _value_of(variable: Message) -> object:
    if variable.get("type", choice("VALUE", "SECRET"), "VALUE") == "VALUE":
        return variable.need("value", forms.plain(lambda value: value))
    secret = variable.child("secret")
    secret.skip("type")
    secret.refuse("reference", "there is no secret store, so give the variable a value")
    data = secret.child("value").need("data")
    try:
        if "\0" not in (text := binascii.a2b_base64(data, strict_mode=True).decode()):
            return text
    except ValueError:
        pass
    raise secret.fault("expected text in Base64", "value", "data")


def _read_container(container: Message, job: Job) -> None:
    mappings: list[Message] = []
    network = "host"
    if job.is_docker:
        container.refuse("mesos", 'it needs "type": "MESOS"')
        job.docker = docker = container.child("docker")
        job.set("image", docker.need("image", IMAGE))
        job.pull_always(docker.get("force_pull_image", BOOLEAN))
        job.set_privileged(docker.get("privileged", BOOLEAN))
        network = docker.get("network", choice("HOST", "BRIDGE", "NONE", "USER"), "HOST").lower()
        if network == "user":
            raise docker.fault('"USER" is not supported; use "BRIDGE" or "HOST"', "network")
        mappings += docker.children("port_mappings")
        container.ignore("network_infos", "linux_info", "rlimit_info")
    else:
        container.refuse("docker", 'it needs "type": "DOCKER"; or give the image as mesos.image')
        _read_image(container.child("mesos").child("image"), job)
        for info in container.children("network_infos"):
            info.ignore("labels", "groups")
            for address in info.children("ip_addresses"):
                address.refuse("ip_address", "the bridge picks the address")
                address.get("protocol", choice("IPv4"))
            if (name := info.get("name", TEXT)) and network == "bridge":
                raise info.fault("a second network is not supported; keep one")
            if name:
                network = "bridge"
                if name not in _BRIDGES:
                    info.ignore("name")
                mappings += info.children("port_mappings")
            else:
                info.ignore("port_mappings")
        _read_linux(container.child("linux_info"), job)
        for limit in container.child("rlimit_info").children("rlimits"):
            _read_rlimit(limit, job)
    job.set("network", network)
    for mapping in mappings:
        if network != "bridge":
            raise mapping.fault('a port mapping needs "network": "BRIDGE"')
        host = mapping.need("host_port", jobs.PORT)
        inside = mapping.need("container_port", jobs.PORT)
        for protocol in mapping.get("protocol", jobs.PROTOCOLS, ["tcp"]):
            job.publish(host, inside, protocol)
    if network != "host":
        job.set("hostname", container.get("hostname", fields.HOSTNAME))
    elif job.is_docker and container.has("hostname"):
        raise container.fault('this needs another network than "HOST"', "hostname")
    else:
        container.ignore("hostname")
    if container.has("tty_info"):
        container.child("tty_info").ignore("window_size")
        job.set("tty", True)
    read_task_volumes(container, job)


def _read_image(image: Message, job: Job) -> None:
    if not image:
        return
    if image.get("type", choice("DOCKER", "APPC"), "DOCKER") == "APPC":
        raise image.fault("Appc images are not supported; use a Docker or OCI image", "type")
    docker = image.child("docker")
    job.set("image", docker.need("name", IMAGE))
    job.pull_always(not image.get("cached", BOOLEAN, True))
    for key in ("credential", "config"):
        docker.refuse(key, jobs.LOG_IN)


def _read_linux(linux: Message, job: Job) -> None:
    linux.refuse("share_pid_namespace", "every container has its own processes")
    linux.ignore("share_cgroups")
    job.read_ipc(linux, "ipc_mode", "shm_size")
    job.read_seccomp(linux.child("seccomp"), "profile_name")
    old, effective, bounding = (
        linux.child(key).get("capabilities", privileges.CAPABILITY_NAMES, ())
        if linux.has(key)
        else None
        for key in ("capability_info", "effective_capabilities", "bounding_capabilities")
    )
    if old is not None and effective is not None:
        raise linux.fault("this is the old name of effective_capabilities", "capability_info")
    granted = next((names for names in (effective, old, bounding) if names is not None), None)
    if granted is None:
        return
    if bounding is not None and {*granted} != {*bounding}:
        if beyond := [name for name in granted if name not in bounding]:
            cause = f"this lacks the effective capability {show(beyond[0])}; add it"
            raise linux.fault(cause, "bounding_capabilities")
        linux.ignore("bounding_capabilities")
    job.set("capabilities", {"drop": ["ALL"], "add": list(granted)})


def _read_rlimit(limit: Message, job: Job) -> None:
    if limit.has("soft") != limit.has("hard"):
        raise limit.fault('give both "soft" and "hard", or neither for no limit')
    pair = [limit.get(key, _RLIMIT, "unlimited") for key in ("soft", "hard")]
    name = limit.need("type").removeprefix("RLMT_")
    job.fields.setdefault("rlimits", {}).update(limit.check({name: pair}, privileges.RLIMITS))
