"""What is given is laid over what is saved. These tests need no engine."""

import json
import os
from pathlib import Path

import pytest

from asynccontainer import SettingsError
from asynccontainer.settings.saved import Leftover, ResolvedSettings, Saved, reset
from asynccontainer.settings.sources import gather, to_match


@pytest.fixture
def state(tmp_path):
    return str(tmp_path)


def save(state, **given):
    Saved.load(state).updated(gather(given)).store(state)


def resolve(state, **given):
    return ResolvedSettings(gather({"state_dir": state, **given})).settings()


def config(text, name="a.toml"):
    Path(name).write_text(text)
    return name


def test_leaving_a_setting_out_never_drops_it(state):
    save(state, nvidia_gpu_devices=[2, 3], resources="cpus:8;mem:1G")
    save(state, resources="cpus:4", metrics=9464)
    found = resolve(state, docker="podman")
    assert (found.nvidia_gpu_devices, found.cpus, found.memory) == ((2, 3), 4, 1 << 30)
    assert (found.metrics, found.docker) == (("127.0.0.1", 9464), "podman")
    assert found.differences({"resources": "cpus:4"}) == []
    assert resolve(state, resources="").memory is None


@pytest.mark.parametrize(
    ("given", "count", "devices"),
    [
        ({"nvidia_gpu_devices": [0]}, None, (0,)),
        ({"resources": "gpus:0"}, 0, None),
        ({"isolation": ""}, None, None),
        ({"resources": "cpus:1"}, 2, (2, 3)),
    ],
)
def test_a_given_choice_of_gpus_outranks_a_saved_one(state, given, count, devices):
    save(state, nvidia_gpu_devices=[2, 3], resources="gpus:2")
    found = resolve(state, **given)
    assert (found.gpu_count, found.nvidia_gpu_devices) == (count, devices)
    save(state, **given)
    assert resolve(state) == found
    again = resolve(state, isolation="gpu/nvidia", resources="")
    assert again.nvidia_gpu_devices == (devices or (2, 3))


def test_a_config_file_is_read_again_beneath_the_saved_flags(state):
    file = config("nvidia_gpu_devices = [0, 1]\ndocker = 'a'\nmetrics = 1\nsocket = '/a'")
    save(state, config=file, docker="a")
    config("nvidia_gpu_devices = [1]\ndocker = 'b'\nsocket = '/b'")
    found = resolve(state)
    assert (found.nvidia_gpu_devices, found.metrics, found.socket) == ((1,), None, Path("/b"))
    assert found.docker == "a"
    assert to_match(gather({"config": file})) == {"nvidia_gpu_devices": "1", "docker": "b"}


def test_a_given_config_file_replaces_only_the_settings_that_it_has(state):
    first = config("nvidia_gpu_devices = [2]\n[quotas.default]\ngpus = 1")
    save(state, config=first, docker="flag", resources="cpus:2;mem:1G")
    second = config("docker = 'file'\n[resources]\ncpus = 3", "b.toml")
    given = resolve(state, config=second)
    save(state, config=second)
    for found in (given, resolve(state)):
        assert (found.nvidia_gpu_devices, found.docker) == ((2,), "file")
        assert (found.cpus, found.memory, found._quotas.default) == (3, 1 << 30, {"gpus": 1})


def test_an_earlier_config_file_that_has_gone_does_not_widen_the_pool(state):
    save(state, config=config("nvidia_gpu_devices = [2]"))
    save(state, config=config("docker = 'b'", "b.toml"))
    os.rename("a.toml", "moved.toml")
    for given in ({}, {"config": "b.toml"}):
        with pytest.raises(SettingsError, match=r"(?s)a\.toml.*settings reset config"):
            resolve(state, **given)
    save(state, config="moved.toml")
    assert (resolve(state).nvidia_gpu_devices, resolve(state).docker) == ((2,), "b")


def test_a_config_file_that_has_gone_does_not_give_way_to_the_defaults(state):
    save(state, config=config("nvidia_gpu_devices = [2]"))
    os.rename("a.toml", "b.toml")
    with pytest.raises(SettingsError, match=r"(?s)a\.toml.*does not exist.*settings reset config"):
        resolve(state)
    assert resolve(state, config="b.toml").nvidia_gpu_devices == (2,)
    assert reset(state, ["config"]) == ["config"]
    assert resolve(state).nvidia_gpu_devices is None


@pytest.mark.parametrize(
    ("change", "devices", "docker"),
    [("none", (2, 3), "flag"), ("edited", (3,), "file"), ("deleted", (2, 3), "flag")],
)
def test_the_first_releases_copies_of_a_config_file_give_way_to_it(state, change, devices, docker):
    file = Path(config("nvidia_gpu_devices = [2, 3]\ndocker = 'file'")).absolute()
    flat = {"nvidia_gpu_devices": "2,3", "docker": "flag", "metrics": "1", "config": str(file)}
    Path("agent.settings").write_text(json.dumps(flat))
    os.utime(file, (1, 1))
    os.utime("agent.settings", (2, 2))
    if change == "edited":
        config("nvidia_gpu_devices = [3]\ndocker = 'file'")
    elif change == "deleted":
        file.unlink()
    save(state)
    found = resolve(state)
    assert (found.nvidia_gpu_devices, found.docker, found.metrics[1]) == (devices, docker, 1)
    assert ("nvidia_gpu_devices" in Saved.load(state).flags) == (change == "deleted")


@pytest.mark.parametrize("text", ["", "[]", '{"docker": 1}', '{"flags": {}, "configs": [1]}'])
def test_damaged_settings_are_refused_until_they_are_reset(state, text):
    Path("agent.settings").write_text(text)
    with pytest.raises(SettingsError, match=r"is damaged.*settings reset"):
        resolve(state)
    reset(state, [])
    assert resolve(state).docker == "docker"


def test_forgetting_a_setting_forgets_what_needs_it(state):
    save(state, nvidia_gpu_devices=[1], resources="gpus:1;cpus:2", socket="/a", socket_group="lab")
    forgotten = reset(state, ["socket", "nvidia_gpu_devices"])
    assert forgotten == ["nvidia_gpu_devices", "socket", "socket_group"]
    assert Saved.load(state) == Saved({"resources": "cpus:2"})


def test_what_a_program_leaves_only_fills_in_for_the_operator(state):
    save(state, docker="operator")
    own = {"docker": "a", "lease_dir": "/a", "nvidia_gpu_devices": "0", "isolation": ""}
    Leftover(own | {"resources": "cpus:1;gpus:1"}, has_queue=True).store(state)
    found = resolve(state)
    assert (found.docker, found.lease_dir, found.cpus) == ("operator", Path("/a"), 1)
    assert (found.nvidia_gpu_devices, found.isolation) == (None, ("gpu/nvidia",))
    Leftover({"resources": "cpus:1"}, has_queue=False).store(state)
    assert resolve(state).cpus is None
