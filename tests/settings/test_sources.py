"""Where settings come from."""

import os
from pathlib import Path
from unittest.mock import ANY

import pytest

from asynccontainer import SettingsError
from asynccontainer.settings.sources import OPTIONS, gather, state_dir, with_config


def test_a_flag_beats_a_variable_which_beats_the_config_file(monkeypatch):
    Path("a.toml").write_text('state-dir = "/file"\nlease_dir = "/file"\nsocket = "/file"')
    monkeypatch.setenv("ASYNCCONTAINER_CONFIG", "a.toml")
    monkeypatch.setenv("ASYNCCONTAINER_STATE_DIR", "/variable")
    monkeypatch.setenv("ASYNCCONTAINER_LEASE_DIR", "/variable")
    found = gather({"state_dir": "/flag", "lease_dir": None})
    assert found == {
        "state_dir": "/flag",
        "lease_dir": "/variable",
        "socket": "/file",
        "config": ANY,
    }


@pytest.mark.parametrize("name", [name for name, _, _ in OPTIONS if name != "config"])
def test_every_setting_is_a_variable(monkeypatch, name):
    monkeypatch.setenv(f"ASYNCCONTAINER_{name.upper()}", "/a")
    assert gather({}) == {name: "/a"}


def test_an_empty_variable_is_unset_unless_it_is_a_list(monkeypatch):
    monkeypatch.setenv("ASYNCCONTAINER_STATE_DIR", "")
    monkeypatch.setenv("ASYNCCONTAINER_NVIDIA_GPU_DEVICES", "")
    assert gather({}) == {"nvidia_gpu_devices": ""}


def test_a_misspelt_variable_is_refused_but_an_unrelated_one_is_not(monkeypatch):
    monkeypatch.setenv("ASYNCCONTAINER_SERVICE_HOST", "10.0.0.1")
    assert gather({}) == {}
    monkeypatch.setenv("ASYNCCONTAINER_STATEDIR", "/a")
    with pytest.raises(SettingsError, match="did you mean ASYNCCONTAINER_STATE_DIR"):
        gather({})


def test_keywords_may_be_python_values(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    given = {
        "state_dir": Path("state"),
        "lease_dir": "~/leases",
        "nvidia_gpu_devices": range(2),
        "resources": {"cpus": 8, "gpus": 2},
        "isolation": ["gpu/nvidia", "mine"],
    }
    assert gather(given) == {
        "state_dir": str(tmp_path / "state"),
        "lease_dir": "/home/a/leases",
        "nvidia_gpu_devices": "0,1",
        "resources": "cpus:8;gpus:2",
        "isolation": "gpu/nvidia,mine",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_file_is_read_as_saved_and_its_paths_start_beside_it(tmp_path, encoding):
    Path("etc").mkdir()
    text = '# Ours\r\nstate_dir = "état"\r\n[resources]\r\nmem = "32G"\r\n'
    Path("etc/a.toml").write_bytes(text.encode(encoding))
    found = with_config(gather({"config": "etc/a.toml"}))
    assert found.pop("config") == str(tmp_path / "etc/a.toml")
    assert found == {"state_dir": str(tmp_path / "etc/état"), "resources": "mem:32G"}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"state_dir = /a", "not valid TOML.*line 1"),
        (b'statedir = "/a"', "did you mean state_dir"),
        (b'state_dir = "/a"\nstate-dir = "/b"', "given twice"),
        (b'config = "b.toml"', "cannot name another"),
        (b"state_dir = true", "takes text"),
        (b'state_dir = "\xe9"', "save it as UTF-8"),
        ('state_dir = "/a"'.encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"#" * (2**20 + 1), "over 1 MiB", id="large"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_a_bad_config_file_is_named_with_the_cause(raw, cause):
    Path("a.toml").write_bytes(raw)
    with pytest.raises(SettingsError, match=rf"a\.toml.*{cause}"):
        gather({"config": "a.toml"})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"config": "nothing"}, "does not exist"),
        ({"config": "pipe"}, "not a regular file"),
        ({"state_dir": ""}, "--state-dir is empty"),
        ({"state_dir": "a\0"}, "NUL"),
        ({"state_dir": "\udcff"}, "UTF-8"),
        ({"state": "a"}, "did you mean state_dir"),
    ],
)
def test_a_bad_setting_is_refused(given, cause):
    os.mkfifo("pipe")
    with pytest.raises(SettingsError, match=cause):
        gather(given)


@pytest.mark.parametrize(
    ("uid", "xdg", "default"),
    [
        (0, "/xdg", "/var/lib/asynccontainer"),
        (1000, "/xdg", "/xdg/asynccontainer/{host}"),
        (1000, "relative", "/home/a/.local/state/asynccontainer/{host}"),
    ],
)
def test_the_default_state_directory_is_per_user_and_host(monkeypatch, uid, xdg, default):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_STATE_HOME", xdg)
    assert state_dir({}) == default.format(host=os.uname().nodename)
