"""An app's network, its ports, and the variables that name them."""

from asynccontainer.spec import fields, forms
from asynccontainer.spec.formats.mesos.job import PORT, PROTOCOLS, Job
from asynccontainer.spec.formats.mesos.message import Message, enum
from asynccontainer.spec.forms import BOOLEAN, TEXT


def read_network(app: Message, container: Message, job: Job) -> None:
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
    old = docker.get("network", enum("HOST", "BRIDGE", "USER", "NONE"), "HOST").lower()
    mode: str = {"bridge": "container/bridge", "user": "container"}.get(old, old)
    if app.has("ipAddress"):
        app.ignore("ipAddress")
        mode = "container" if mode == "host" else mode
    for index, network in enumerate(app.children("networks")):
        if index:
            raise network.fault("a second network is not supported; keep one")
        network.ignore("name", "labels")
        mode = network.get("mode", enum("host", "container/bridge", "container"), "container")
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
