"""What Mesos tasks and Marathon apps become."""

import copy
import json
import random
from pathlib import Path

import pytest

from asynccontainer.errors import SpecError
from asynccontainer.images.config import apply_config
from asynccontainer.images.sources import Config
from asynccontainer.spec import Spec, parse_spec
from asynccontainer.spec.model import decode_job

SANDBOX = "/mnt/mesos/sandbox"
IMAGE = {"type": "MESOS", "mesos": {"image": {"type": "DOCKER", "docker": {"name": "demo"}}}}
DOCKER = {"type": "DOCKER", "docker": {"image": "demo"}}


def scalar(name, value, **more):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}, **more}


def task(container=None, command=None, **more):
    ids = {"name": "my task", "task_id": {"value": "t1"}, "agent_id": {"value": ""}}
    return {**ids, "command": command or {"value": "true"}, "container": container, **more}


def app(**more):
    return {"id": "/ml/fit", "cmd": "true", **more}


def convert(data):
    conversion, spec = decode_job(json.dumps(data).encode(), Path("/tmp"), "job.json")
    assert parse_spec(json.loads(json.dumps(conversion.spec()))) == spec
    return spec, conversion.warning


FULL_TASK = task(
    {
        **IMAGE,
        "hostname": "box",
        "network_infos": [
            {"name": "overlay", "port_mappings": [{"host_port": "8080", "container_port": 80}]}
        ],
        "volumes": [
            {"host_path": "/usr", "container_path": "in", "mode": "RO"},
            {"host_path": "out", "container_path": "/out", "mode": "RW"},
        ],
        "linux_info": {
            "effective_capabilities": {"capabilities": ["NET_RAW"]},
            "ipc_mode": "PRIVATE",
            "shm_size": 16,
        },
        "rlimit_info": {
            "rlimits": [{"type": "RLMT_NOFILE", "soft": 10, "hard": 20}, {"type": "RLMT_CORE"}]
        },
    },
    {
        "value": "true",
        "user": "nobody",
        "uris": [{"value": "a.tgz", "extract": False, "output_file": "b.tgz", "cache": True}],
        "environment": {
            "variables": [
                {"name": "A", "value": ""},
                {"name": "B", "type": "SECRET", "secret": {"value": {"data": "aGk="}}},
            ]
        },
    },
    resources=[
        scalar("cpus", 0.5),
        scalar("cpus", "0.25", role="ml"),
        scalar("mem", 64),
        scalar("gpus", 2.0),
        scalar("disk", 10),
    ],
    limits={"mem": {"value": 96}},
    labels={"labels": [{"key": "a"}]},
    kill_policy={"grace_period": {"nanoseconds": "1500000000"}},
    max_completion_time={"nanoseconds": 60 * 10**9},
    health_check={"type": "TCP"},
    _note="mine",
)
FULL_APP = app(
    gpus=1,
    resourceLimits={"cpus": "unlimited"},
    env={"HOST": "mine", "PORT1": "5"},
    labels={"a-b": "c", "long": "x" * 512},
    uris=["https://files.invalid/a.zip"],
    fetch=[{"uri": "/b", "executable": True, "destPath": "bin/b"}],
    taskKillGracePeriodSeconds=7,
    constraints=[["hostname", "UNIQUE"]],
    dependencies=[],
    tasksRunning=1,
    networks=[{"mode": "container/bridge"}],
    container={
        "type": "MESOS",
        "docker": {"image": "demo", "forcePullImage": True},
        "volumes": [{"hostPath": "/usr", "containerPath": "/in", "mode": "RO"}],
        "portMappings": [
            {"containerPort": 80, "name": "http", "servicePort": 10000},
            {"hostPort": 5353, "protocol": "udp,tcp"},
        ],
    },
)


@pytest.mark.parametrize(
    ("entrypoint", "shell", "value", "arguments", "native", "docker"),
    [
        ("E e", None, "v", "a b", "/bin/sh -c v", "/bin/sh -c v"),
        ("E e", False, "v", "a b", "v b", "E e v a b"),
        ("E e", False, "v", "", "v", "E e v"),
        ("E e", False, None, "a b", "E e a b", "E e a b"),
        ("E e", False, None, "", "E e C c", "E e C c"),
        ("", False, None, "a b", "C a b", "a b"),
        ("", False, None, "", "C c", "C c"),
    ],
)
def test_the_command_table(entrypoint, shell, value, arguments, native, docker):
    config = Config(entrypoint=tuple(entrypoint.split()), cmd=("C", "c"), user="7")
    command = {"shell": shell, "value": value, "arguments": arguments.split()}
    for container, line, user in ((IMAGE, native, "0"), (DOCKER, docker, "7")):
        spec = apply_config(convert(task(container, command))[0], config)
        assert (" ".join(spec.entrypoint + spec.command), spec.user) == (line, user)
        assert spec.argv0 == ("a" if line == "v b" else None)


def test_a_whole_task():
    spec, warning = convert(FULL_TASK)
    assert spec == parse_spec(
        {
            "name": "my-task",
            "image": "demo",
            "entrypoint": [],
            "command": "true",
            "user": "nobody",
            "hostname": "box",
            "env": {"A": "", "B": "hi", "MESOS_SANDBOX": SANDBOX, "MESOS_TASK_ID": "t1"},
            "resources": {"cpus": 0.75, "memory": "96M", "gpus": 2, "shm": "16M"},
            "network": "bridge",
            "ports": ["0.0.0.0:8080:80"],
            "sandbox": SANDBOX,
            "volumes": [f"/usr:{SANDBOX}/in:ro"],
            "sandbox_volumes": [{"source": "out", "target": "/out"}],
            "fetch": [{"uri": "/tmp/a.tgz", "extract": False, "output_file": "b.tgz"}],
            "capabilities": {"drop": ["ALL"], "add": ["NET_RAW"]},
            "rlimits": {"nofile": [10, 20], "core": "unlimited"},
            "labels": {"a": ""},
            "stop_grace": 1.5,
            "health": False,
            "timeout": 60,
        }
    )
    assert {*warning.split(": ")[1].split(", ")} == {
        *("health_check.TCP", "_note (unknown)", "resources.role", "resources.disk"),
        *("container.network_infos.name", "command.uris.cache"),
    }


def test_a_whole_app():
    spec, warning = convert(FULL_APP)
    assert warning.endswith(": constraints, container.portMappings.servicePort")
    assert (spec.name, spec.pull, spec.stop_grace) == ("fit.ml", "always", 7)
    assert (spec.resources.cpus, spec.resources.memory) == (None, 128 << 20)
    assert [(port.host, port.container, port.protocol, port.env) for port in spec.ports] == [
        (None, 80, "tcp", ("PORT", "PORTS", "PORT0", "PORT_80", "PORT_HTTP")),
        (5353, 0, "tcp", ("PORTS", "PORT_5353")),
        (5353, 5353, "udp", ()),
    ]
    assert [(each.output_file, each.executable) for each in spec.fetch] == [
        ("bin/b", True),
        (None, False),
    ]
    assert spec.env == {
        "HOST": "mine",
        "PORT1": "5",
        "MESOS_SANDBOX": SANDBOX,
        "MESOS_TASK_ID": "ml_fit.instance-1",
        "MARATHON_APP_ID": "/ml/fit",
        "MARATHON_APP_DOCKER_IMAGE": "demo",
        "MARATHON_APP_LABELS": "A_B",
        "MARATHON_APP_LABEL_A_B": "c",
        "MARATHON_APP_RESOURCE_CPUS": "1.0",
        "MARATHON_APP_RESOURCE_MEM": "128.0",
        "MARATHON_APP_RESOURCE_DISK": "0.0",
        "MARATHON_APP_RESOURCE_GPUS": "1",
    }
    assert convert({"app": FULL_APP})[0] == spec


def test_an_apps_ports_on_each_network():
    def ports(**fields):
        spec = convert(app(**fields))[0]
        return spec.network, [(port.host, port.container) for port in spec.ports]

    def old(network):
        docker = {"image": "demo", "network": network, "portMappings": [{"containerPort": 80}]}
        return {"type": "MESOS", "docker": docker}

    assert ports() == ports(portDefinitions=[{"port": 80}]) == ("host", [(None, 0)])
    assert ports(portDefinitions=[]) == ("host", [])
    assert ports(ports=[80, 0], requirePorts=True) == ("host", [(80, 0), (None, 0)])
    assert ports(container=old("BRIDGE")) == ("bridge", [(None, 80)])
    assert ports(container=old("USER")) == ("bridge", [])
    assert convert(app(container=old("USER")))[0].env["PORT0"] == "80"


def test_docker_is_marathons_default_and_gets_gpus_and_parameters():
    flags = {"shm-size": "1g", "label": "a=b", "ulimit": "nofile=5:6", "log-driver": "none"}
    parameters = [{"key": key, "value": value} for key, value in flags.items()]
    container = {"docker": {"image": "demo", "parameters": parameters}}
    spec, warning = convert(app(gpus=2, user="me", container=container))
    assert (spec.containerizer, spec.resources.gpus.count, spec.user) == ("docker", 2, None)
    assert (spec.resources.shm, spec.labels) == (1 << 30, {"a": "b"})
    assert spec.rlimits == {"nofile": (5, 6)}
    assert warning.endswith(": user, container.docker.parameters.log_driver")


def with_parameters(*pairs):
    parameters = [{"key": key, "value": value} for key, value in pairs]
    return app(container={"docker": {"image": "demo", "parameters": parameters}})


def test_parameters_in_dockers_usual_forms():
    pairs = ("runtime", "nvidia"), ("gpus", "1"), ("device", "/dev/null:/dev/null:rwm")
    spec, _ = convert(with_parameters(*pairs, ("env", "PORT0=5")))
    assert (spec.devices, spec.resources.gpus.count) == (("/dev/null",), 1)
    assert spec.env["PORT0"] == "5"
    assert spec.ports[0].env == ("PORT", "PORTS", "PORT_DEFAULT")


def test_the_hosts_ipc_makes_a_size_of_shm_idle():
    flags = [{"key": "shm-size", "value": "1g"}, {"key": "ipc", "value": "host"}]
    spec, warning = convert(task(DOCKER | {"docker": {"image": "demo", "parameters": flags}}))
    assert "shm_size" in warning
    assert (spec.ipc, spec.resources.shm) == ("host", Spec(command=["true"]).resources.shm)


@pytest.mark.parametrize(("parts", "limit"), [([0.1, 0.2], 0.3), ([2 / 3], 2 / 3)])
def test_a_limit_may_equal_the_request(parts, limit):
    resources = [scalar("cpus", part) for part in parts]
    spec, _ = convert(task(resources=resources, limits={"cpus": {"value": limit}}))
    assert spec.resources.cpus == round(limit, 3)


def test_a_misspelt_resource_is_refused():
    with pytest.raises(SpecError, match='did you mean "gpus"'):
        convert(task(resources=[scalar("gpu", 1)]))


def test_an_app_as_marathon_returns_it():
    uri = "https://files.invalid/run.sh"
    returned = app(executor="", args=None, uris=[uri], fetch=[{"uri": uri, "executable": True}])
    for data in (returned, {"app": returned}, returned | {"executor": "//cmd"}):
        spec, warning = convert(data)
        assert ([each.executable for each in spec.fetch], warning) == ([True], None)


def volume(**fields):
    return {"type": "MESOS", "volumes": [{"containerPath": "a", "mode": "RW", **fields}]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (task(executor={"name": "x"}), "executor: this is not supported"),
        (task(command={"arguments": ["a"]}), 'command: "shell" is true'),
        (task(command={"shell": False}), "command: without an image"),
        (task(resources=[scalar("gpus", 0.5)]), "resources[0].scalar.value: expected a whole"),
        (task(resources=[scalar("mem", 99)], limits={"mem": {"value": 50}}), "limits.mem.value"),
        (task({"volumes": []}), 'container: "type" is missing'),
        (task({**DOCKER, "hostname": "a"}), "container.hostname"),
        (task({**IMAGE, "linux_info": {"share_pid_namespace": True}}), "share_pid_namespace"),
        (task(killPolicy={}), 'killPolicy: unknown key; did you mean "kill_policy"'),
        (app(args=["a"]), "args: an app has"),
        (app(id="/Upper"), "id: expected a path"),
        (app(executor="/bin/mine"), "executor: this is not supported"),
        (app(uris="http://me:secret@a/b?sig=secret"), 'not "http://...@a/b?..."'),
        (app(fetch=["http://me:secret@a/b"]), 'not "http://...@a/b"'),
        (with_parameters(("device", "/dev/null:/dev/zero")), "a device keeps its path"),
        (with_parameters(("runtime", "nvidia")), 'ask for a number of "gpus"'),
        (app(gpu=1), 'did you mean "gpus"'),
        (app(env={"A": {"secret": "s"}}), "env.A: a secret is not supported"),
        (app(uris=["hdfs://a/b"]), 'uris[0]: cannot fetch by "hdfs"'),
        (with_parameters(("security-opt", "label=disable")), "the only option that is supported"),
        (with_parameters(("volume", "./a:/a")), "an absolute path or a volume's name"),
        (with_parameters(("tmpfs", "/a:suid")), "parameters[0].value: --tmpfs"),
        (app(container=volume(persistent={}, hostPath="a")), "a second source"),
        (app(container=volume(external={"name": "a/b"})), "external.name: expected a volume's"),
        (
            app(container=volume(external={"name": "ab", "options": {"dvdi/driver": "rexray"}})),
            'the volume driver "rexray" is not supported',
        ),
        (app(healthChecks=[{"protocol": "COMMAND"}]), 'healthChecks[0].command: "value" is'),
        (app(container=volume(hostPath="../a")), "volumes[0].hostPath: expected a relative"),
        (app(instances=2, ports=[80], requirePorts=True), "2 instances cannot all have"),
        ({"id": "/a", "apps": [app()]}, "apps: this is not supported"),
    ],
)
def test_what_would_run_differently_is_refused_by_name(data, message):
    with pytest.raises(SpecError) as caught:
        convert(data)
    assert message in str(caught.value)
    assert str(caught.value).startswith("job.json, line 1")


def mounts(spec):
    return [(each.volume, each.target, each.read_only) for each in spec.volumes]


def test_each_instance_has_its_own_persistent_volume_wherever_it_is_mounted():
    volumes = [
        {"containerPath": "/var/db", "hostPath": "./data/", "mode": "RO"},
        {"containerPath": "data", "mode": "RW", "persistent": {"size": 10, "type": "root"}},
        {"containerPath": "/shared", "mode": "RW", "external": {"name": "all", "provider": "dvdi"}},
    ]
    data = app(instances=2, container=DOCKER | {"volumes": volumes})
    conversion, _ = decode_job(json.dumps(data).encode(), Path("/tmp"), "job.json")
    assert conversion.warning.endswith(": container.volumes.persistent.size")
    for number in (1, 2):
        own = f"ml_fit__{number}_data"
        spec = parse_spec(conversion.spec(number))
        assert mounts(spec) == [
            (own, f"{SANDBOX}/data", False),
            (own, "/var/db", True),
            ("all", "/shared", False),
        ]
        assert not spec.sandbox_volumes
    volumes[0]["hostPath"] = "data/part"
    with pytest.raises(SpecError, match="a part of a persistent volume"):
        convert(data)


def test_a_tasks_persistent_and_docker_volumes_are_named_ones():
    disk = {"persistence": {"id": "id1"}, "volume": {"container_path": "db", "mode": "RW"}}
    source = {"type": "DOCKER_VOLUME", "docker_volume": {"name": "cache", "driver": "local"}}
    volumes = [
        {"container_path": "/cache", "mode": "RO", "source": source},
        {"container_path": "/old", "mode": "RW", "host_path": "old"},
    ]
    docker = {"image": "demo", "volume_driver": "local"}
    container = DOCKER | {"docker": docker, "volumes": volumes}
    spec, _ = convert(task(container, resources=[scalar("disk", 64, disk=disk)]))
    assert mounts(spec) == [
        ("id1", f"{SANDBOX}/db", False),
        ("cache", "/cache", True),
        ("old", "/old", False),
    ]


def timing(health):
    return health.interval, health.timeout, health.retries, health.start_period


def test_an_apps_first_command_check_runs_and_the_others_are_named():
    command = {"protocol": "COMMAND", "command": {"value": "test -e up"}}
    spec, warning = convert(app(healthChecks=[{"path": "/"}, command, command]))
    assert spec.health.command == ("/bin/sh", "-c", "test -e up")
    assert timing(spec.health) == (60, 20, 3, 300)
    assert warning.endswith(": healthChecks.HTTP, healthChecks.second_COMMAND")


def test_a_tasks_check_has_mesos_defaults_and_zeros():
    check = {"command": {"shell": False, "value": "/bin/test", "arguments": ["test", "a"]}}
    spec, warning = convert(task(health_check=check))
    assert (spec.health.command, warning) == (("/bin/test", "a"), None)
    assert timing(spec.health) == (10, 20, 3, 15)
    zeros = check | {"timeout_seconds": 0, "consecutive_failures": 0}
    assert timing(convert(task(health_check=zeros))[0].health) == (10, 24 * 3600, 1, 15)


def test_disk_and_dependencies_never_keep_an_app_from_running():
    spec, warning = convert(app(disk=1, dependencies=["/elsewhere"]))
    assert (spec.resources.disk, spec.after) == (None, ())
    assert warning.endswith(": dependencies, disk")


def test_a_privileged_container_is_native_so_that_it_gets_only_its_own_gpus():
    container = DOCKER | {"docker": {"image": "demo", "privileged": True}}
    for data in (task(container), app(container=container), with_parameters(("privileged", ""))):
        spec, _ = convert(data)
        assert (spec.privileged, spec.containerizer) == (True, "native")
    spec, _ = convert(with_parameters(("privileged", "false")))
    assert (spec.privileged, spec.containerizer) == (False, "docker")


def test_parameters_for_the_process_and_its_mounts():
    flags = {
        "cpu-shares": "512",
        "cpuset-cpus": "0",
        "group-add": "video",
        "init": "false",
        "security-opt": "no-new-privileges=false",
        "stop-signal": "SIGINT",
        "sysctl": "kernel.msgmax=9000",
        "tmpfs": "/run:size=1m",
        "volume": "cache:/cache:ro",
    }
    spec, warning = convert(with_parameters(*flags.items()))
    assert (spec.resources.cpu_shares, spec.resources.cpuset, warning) == (512, "0", None)
    assert (spec.groups, spec.init, spec.no_new_privileges) == (("video",), False, False)
    assert (spec.stop_signal, spec.sysctls) == ("SIGINT", {"kernel.msgmax": "9000"})
    assert [(each.target, each.size) for each in spec.tmpfs] == [("/run", 1 << 20)]
    assert mounts(spec) == [("cache", "/cache", True)]


def test_python_takes_one_instance_and_logs_the_warning(tmp_path, caplog):
    (path := tmp_path / "app.json").write_text(json.dumps(FULL_APP), encoding="utf-16")
    assert Spec.load(path) == parse_spec(FULL_APP) == convert(FULL_APP)[0]
    assert ["constraints" in line for line in caplog.messages] == [True, True]
    with pytest.raises(SpecError, match="instances: a spec is one container, not 0"):
        parse_spec(app(instances=0))


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_wrong_value_is_a_spec_error():
    odd = [None, True, -1, 0, 1e999, 10**40, 0.5, "", "\0", "\ud800", "/", [], [[]], {}, {"": 1}]
    chance, refusals = random.Random(9), []
    for _ in range(600):
        data = copy.deepcopy(chance.choice([FULL_TASK, FULL_APP]))
        holder, key = chance.choice(list(places(data)))
        holder[key] = chance.choice(odd)
        try:
            parse_spec(data)
        except SpecError as error:
            refusals.append(str(error))
    assert 200 < len(refusals) < 600
    assert all(map(str.isprintable, refusals))
