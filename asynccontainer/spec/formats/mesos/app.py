"""A Marathon app, as `/v2/apps` takes and returns it."""

import os
import re

from asynccontainer.spec import fields, forms, units
from asynccontainer.spec.formats.mesos import job as jobs
from asynccontainer.spec.formats.mesos.health import read_app_checks
from asynccontainer.spec.formats.mesos.job import PORT, PROTOCOLS, Job
from asynccontainer.spec.formats.mesos.message import Message
from asynccontainer.spec.formats.mesos.parameters import read_parameters
from asynccontainer.spec.formats.mesos.volumes import read_app_volumes
from asynccontainer.spec.forms import BOOLEAN, TEXT, choice
from asynccontainer.spec.images import IMAGE
from asynccontainer.spec.problems import expected

_MOST_INSTANCES = 1000
_LONGEST_NAME = 120  # An instance's number follows it.
_LONGEST_VARIABLE = 512
_LABEL_PREFIX = "MARATHON_APP_LABEL_"
_CLUSTER = """
    acceptedResourceRoles backoffFactor backoffSeconds check constraints dependencies disk
    executorResources killSelection maxLaunchDelaySeconds readinessChecks residency
    role secrets taskLostBehavior unreachableStrategy upgradeStrategy
"""
# What Marathon adds when it returns an app.
_REPORTED = """
    deployments lastTaskFailure readinessCheckResults taskStats tasks tasksHealthy tasksRunning
    tasksStaged tasksUnhealthy versionInfo
"""


def read_app(app: Message) -> Job:
    """The job that a Marathon app describes."""
    if app.has("app"):
        app = app.child("app")
    for key in ("apps", "groups"):
        app.refuse(key, "put each app of a group in a file of its own")
    app.refuse("containers", "put each container of a pod in an app of its own")
    app.refuse("storeUrls", 'use "fetch"')
    if app.get("executor", TEXT) != "//cmd":
        app.refuse("executor", "a custom executor needs a Mesos agent, so leave it out")
    app.ignore(*_CLUSTER.split())
    app.skip(*_REPORTED.split())
    container = app.child("container")
    kind = container.get("type", choice("DOCKER", "MESOS"), "DOCKER") if container else "MESOS"
    job = Job(is_docker=kind == "DOCKER")
    path = app.need("id", TEXT.then(_split_id))
    job.set("name", ".".join(reversed(path)))
    job.instances = app.get("instances", units.integer(0, _MOST_INSTANCES), 1)
    job.task_id_prefix = "_".join(path)
    job.env |= {"MARATHON_APP_ID": "/" + "/".join(path), "HOST": os.uname().nodename}
    if version := app.get("version", TEXT):
        job.env["MARATHON_APP_VERSION"] = version
    _read_resources(app, job)
    _read_container(container, job)
    _read_command(app, job, has_container=bool(container))
    _read_labels(app, job)
    _read_network(app, container, job)
    job.override_env(_read_env(app))
    job.read_user(app)
    read_app_checks(app, job)
    if job.is_docker:
        read_parameters(job.docker, job)
    _read_fetches(app, job)
    grace = units.number(0, units.MAX_INT64).then(jobs.check_grace)
    job.set("stop_grace", app.get("taskKillGracePeriodSeconds", grace))
    job.set("tty", app.get("tty", BOOLEAN) or None)
    return job


def _split_id(id: str) -> list[str]:
    path = id.strip("/").split("/")
    if len(id) > _LONGEST_NAME or not all(
        re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name) for name in path
    ):
        raise expected(f'a path like "/team/app": up to {_LONGEST_NAME} of a-z, 0-9, . and -', id)
    return path


def _read_resources(app: Message, job: Job) -> None:
    amounts = {
        "cpus": app.get("cpus", jobs.AMOUNT, 1.0),
        "mem": app.get("mem", jobs.AMOUNT, 128.0),
        "disk": app.get("disk", jobs.AMOUNT, 0.0),
        "gpus": app.get("gpus", jobs.GPU_COUNT, 0),
    }
    job.env |= {f"MARATHON_APP_RESOURCE_{key.upper()}": str(each) for key, each in amounts.items()}
    limits = app.child("resourceLimits")
    cpus, mem = (limits.get(k, jobs.limit_above(amounts[k]), amounts[k]) for k in ("cpus", "mem"))
    job.cap(cpus, mem, amounts["gpus"])


def _read_container(container: Message, job: Job) -> None:
    container.refuse("appc", "use a Docker or OCI image")
    job.docker = docker = container.child("docker")
    if job.is_docker and not docker:
        raise container.fault('"type" is "DOCKER" by default, which needs docker.image; add it')
    if docker:
        job.set("image", docker.need("image", IMAGE))
        job.env["MARATHON_APP_DOCKER_IMAGE"] = docker.need("image")
    job.pull_always(docker.get("forcePullImage", BOOLEAN))
    job.set_privileged(docker.get("privileged", BOOLEAN))
    for key in ("credential", "pullConfig"):
        docker.refuse(key, jobs.LOG_IN)
    if job.is_docker:
        container.ignore("linuxInfo")
    else:
        docker.ignore("parameters")
        linux = container.child("linuxInfo")
        job.read_ipc(linux.child("ipcInfo"), "mode", "shmSize")
        job.read_seccomp(linux.child("seccomp"), "profileName")
    read_app_volumes(container, job)


def _read_command(app: Message, job: Job, *, has_container: bool) -> None:
    script, arguments = app.get("cmd", TEXT), app.get("args", fields.ARGUMENTS, ())
    if script and arguments:
        raise app.fault('an app has "cmd" or "args", not both; keep one', "args")
    if script:
        job.run_shell(script)
    elif job.has_image:
        job.run(None, arguments)
    elif not arguments:
        raise app.fault('the app has nothing to run; add "cmd", "args" or an image')
    elif has_container:
        raise app.fault('in a container without an image, these name no program; use "cmd"', "args")
    else:
        job.run(arguments[0], arguments)


def _read_fetches(app: Message, job: Job) -> None:
    """Marathon returns each address in both lists, and only `fetch` has its options."""
    listed = set()
    for item in app.children("fetch"):
        job.read_fetch(item, "uri", "destPath")
        listed.add(item.need("uri"))
    for index, uri in enumerate(app.get("uris", forms.list_of(TEXT), ())):
        if uri not in listed:
            job.add_fetch(app, {"uri": uri}, "uris", index)


def _read_labels(app: Message, job: Job) -> None:
    labels = app.get("labels", fields.LABELS, {})
    job.set("labels", labels or None)
    passed = {
        re.sub(r"[^a-zA-Z0-9_]+", "_", key).upper(): text
        for key, text in labels.items()
        if max(len(_LABEL_PREFIX + key), len(text)) < _LONGEST_VARIABLE
    }
    job.env["MARATHON_APP_LABELS"] = " ".join(passed)
    job.env |= {_LABEL_PREFIX + key: text for key, text in passed.items()}


def _read_env(app: Message) -> dict[str, str]:
    for name, value in app.get("env", forms.plain(forms.entries), {}).items():
        if isinstance(value, dict) and "secret" in value:
            cause = "a secret is not supported, since there is no store; give the variable a value"
            raise app.fault(cause, "env", name)
    env: dict[str, str] = app.get("env", fields.ENV, {})
    return env


def _read_network(app: Message, container: Message, job: Job) -> None:
    mode = _read_mode(app, job.docker)
    job.set("network", mode if mode in ("host", "none") else "bridge")
    holder = container if container.has("portMappings") else job.docker
    requires = app.get("requirePorts", BOOLEAN)
    if mode in ("host", "none"):
        holder.ignore("portMappings")
        job.docker.ignore("portMappings")
    else:
        job.docker.ignore(*(["portMappings"] if holder is container else []))
        app.ignore("portDefinitions", "ports")
        for index, mapping in enumerate(_listed_or_one(holder, "portMappings")):
            _read_mapping(mapping, index, job, maps_by_default=mode == "container/bridge")
    if mode == "none":
        app.ignore("portDefinitions", "ports")
    if mode != "host":
        return
    numbers = app.get("ports", forms.list_of(PORT))
    wanted: list[tuple[int, str, str | None]]
    if numbers is not None and not app.has("portDefinitions"):
        wanted = [(number, "tcp", None) for number in numbers]
    else:
        wanted = [_read_definition(each) for each in _listed_or_one(app, "portDefinitions")]
    for index, (number, protocol, name) in enumerate(wanted):
        _check_one_instance(app, "requirePorts", job, host := number if requires else 0)
        job.publish(host, 0, protocol, _variables(index, number, name, job))


def _read_mode(app: Message, docker: Message) -> str:
    old = docker.get("network", choice("HOST", "BRIDGE", "USER", "NONE"), "HOST").lower()
    mode: str = {"bridge": "container/bridge", "user": "container"}.get(old, old)
    if app.has("ipAddress"):
        app.ignore("ipAddress")
        mode = "container" if mode == "host" else mode
    for index, network in enumerate(app.children("networks")):
        if index:
            raise network.fault("a second network is not supported; keep one")
        network.ignore("name", "labels")
        mode = network.get("mode", choice("host", "container/bridge", "container"), "container")
    return mode


def _listed_or_one(holder: Message, key: str) -> list[Message]:
    return holder.children(key) if holder.has(key) else [Message({"name": "default"}, None)]


def _read_definition(definition: Message) -> tuple[int, str, str | None]:
    definition.ignore("labels")
    protocol = definition.get("protocol", PROTOCOLS, ["tcp"])[0]
    return definition.get("port", PORT, 0), protocol, _read_name(definition)


def _read_name(port: Message) -> str | None:
    name: str | None = port.get("name", TEXT) and port.get("name", fields.VARIABLE_NAME)
    return name


def _read_mapping(mapping: Message, index: int, job: Job, *, maps_by_default: bool) -> None:
    mapping.ignore("servicePort", "labels", "networkNames")
    inside, name = mapping.get("containerPort", PORT, 0), _read_name(mapping)
    host = mapping.get("hostPort", PORT, 0 if maps_by_default else None)
    protocols = mapping.get("protocol", PROTOCOLS, ["tcp"])
    if host is None and inside:
        for label in (index, f"_{inside}", *([f"_{name.upper()}"] if name else [])):
            job.env[f"PORT{label}"] = str(inside)
        return
    if len(protocols) > 1 and not host:
        raise mapping.fault('both protocols on a picked port are not supported; give a "hostPort"')
    _check_one_instance(mapping, "hostPort", job, host or 0)
    job.publish(host or 0, inside, protocols[0], _variables(index, inside or host, name, job))
    if host is None:
        job.ports[-1]["address"] = "127.0.0.1"  # It needs a number, but was not to be published.
    for protocol in protocols[1:]:
        job.publish(host, inside or host, protocol)


def _variables(index: int, number: int, name: str | None, job: Job) -> tuple[str, ...]:
    return (
        *([] if job.ports else ["PORT"]),
        "PORTS",
        f"PORT{index}",
        *([f"PORT_{number}"] if number else []),
        *([f"PORT_{name.upper()}"] if name else []),
    )


def _check_one_instance(origin: Message, key: str, job: Job, host_port: int) -> None:
    if host_port and job.instances > 1:
        raise origin.fault(
            f"{job.instances} instances cannot all have the host's port {host_port}; "
            "write 0 to have one picked for each",
            key,
        )
