"""What settings mean, as far as that needs no driver."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asynccontainer import SettingsError
from asynccontainer.settings import Settings


def parse(**explicit):
    return Settings.parse(explicit)


def test_registries_are_named_as_references_name_them():
    found = parse(
        registry_mirrors="mirror.example/, NVCR.io = http://10.0.0.1:5000/nv",
        insecure_registries="Lab:5000, http://lab, 10.1.2.3/8",
    )
    assert found.registry_mirrors == (
        ("docker.io", "https://mirror.example"),
        ("nvcr.io", "http://10.0.0.1:5000/nv"),
    )
    assert found.insecure_registries == ("lab:5000", "lab", "10.0.0.0/8")


@pytest.mark.parametrize("name", ["registry_mirrors", "insecure_registries"])
@pytest.mark.parametrize("text", ["ftp://a", "a:99999", "a b", "=", "https://me:hunter2@a"])
def test_a_bad_registry_is_refused_without_repeating_credentials(name, text):
    with pytest.raises(SettingsError, match=name.replace("_", "-")) as refusal:
        parse(**{name: text})
    assert "hunter2" not in str(refusal.value)


def test_by_default_every_gpu_is_offered_and_nothing_else_queues():
    found = parse()
    assert found.isolation == ("gpu/nvidia",)
    assert (found.nvidia_gpu_devices, found.gpu_count, found.cpus, found.memory) == (None,) * 4


@pytest.mark.parametrize(
    ("explicit", "count", "devices"),
    [
        ({"nvidia_gpu_devices": "1,2,3"}, None, (1, 2, 3)),
        ({"nvidia_gpu_devices": " 1, gpu-AB12"}, None, (1, "GPU-ab12")),
        ({"nvidia_gpu_devices": ""}, None, ()),
        ({"resources": "gpus:4.0", "nvidia_gpu_devices": "1,2,3,4"}, 4, (1, 2, 3, 4)),
        ({"resources": "gpus:0"}, 0, None),
        ({"resources": "gpus:0", "isolation": "gpu/nvidia"}, 0, None),
    ],
)
def test_gpu_settings_choose_the_pool(explicit, count, devices):
    found = parse(**explicit)
    assert (found.gpu_count, found.nvidia_gpu_devices) == (count, devices)


@pytest.mark.parametrize(
    ("explicit", "cause"),
    [
        *[
            ({"resources": f"gpus:{count}"}, "gpus must be an unsigned integer")
            for count in ("string", "4.9", "-1", "")
        ],
        ({"resources": "gpus:4.0"}, "also give --nvidia-gpu-devices"),
        ({"resources": "gpus:4.0", "nvidia_gpu_devices": "1,2,3"}, "the counts must match"),
        ({"resources": "gpus:0", "nvidia_gpu_devices": "1"}, "the counts must match"),
        *[
            ({"nvidia_gpu_devices": devices}, "must be an unsigned integer or a UUID")
            for devices in ("1,2,string", "1,2.0,3", "-1", "1,,2")
        ],
        ({"nvidia_gpu_devices": "1,2,01"}, "GPU 1 is listed twice"),
        ({"isolation": "", "nvidia_gpu_devices": "1"}, "needs the gpu/nvidia isolator"),
        ({"isolation": "cgroups/cpu", "resources": "gpus:0"}, "needs the gpu/nvidia isolator"),
        ({"isolation": "mine", "nvidia_driver_root": "/a"}, "needs the gpu/nvidia isolator"),
        ({"resources": "cpus=8"}, "NAME:AMOUNT"),
        ({"resources": "cpus:8,mem:1024"}, "semicolons"),
        ({"resources": "cpu:8"}, 'did you mean "cpus"'),
        ({"resources": "cpus:1;cpus:2"}, "given twice"),
        ({"resources": "cpus:0"}, "cpus: expected a number"),
        ({"resources": "mem:lots"}, "a number of MiB"),
        ({"cgroup_parent": "../out"}, 'without ".."'),
        ({"cgroup_parent": "/sys/fs/cgroup/jobs"}, "from the root of the cgroup hierarchy"),
    ],
)
def test_a_bad_setting_names_its_cause(explicit, cause):
    with pytest.raises(SettingsError, match=cause):
        parse(**explicit)


@pytest.mark.parametrize("text", ["cpus:8;mem:32768", " cpus(*): 8.0 ; mem:32G; "])
def test_resources_are_in_the_syntax_of_mesos(text):
    found = parse(resources=text)
    assert (found.cpus, found.memory) == (8, 32 * 2**30)


def test_the_names_of_isolators_that_are_always_on_are_accepted():
    found = parse(isolation="filesystem/linux, cgroups/devices,gpu/nvidia,mine,mine")
    assert found.isolation == ("gpu/nvidia", "mine")


@pytest.mark.parametrize(("text", "path"), [("//jobs/a/", "/jobs/a"), ("./a", "a"), (".", ".")])
def test_a_cgroup_parent_is_absolute_or_relative(text, path):
    assert parse(cgroup_parent=text).cgroup_parent == path


def test_another_spelling_is_no_difference(tmp_path):
    Path("link").symlink_to(tmp_path)
    ours = parse(resources="cpus:8;mem:1024", nvidia_gpu_devices="0,1", lease_dir=str(tmp_path))
    theirs = {
        "resources": "mem:1G;cpus:8.0",
        "nvidia_gpu_devices": "1,0",
        "lease_dir": str(tmp_path / "link"),
        "isolation": "gpu/nvidia,cgroups/cpu",
    }
    assert ours.differences(theirs) == ours.differences({}) == []


def test_each_difference_names_the_flag_and_both_values():
    found = parse(resources="cpus:8").differences({"resources": "cpus:4", "isolation": ""})
    assert found == [
        '--resources is "cpus:4" here, but "cpus:8" in the running agent',
        '--isolation is "" here, but the default in the running agent',
    ]


PIECES = ["cpus", "mem", "gpus", "GPU-a", "gpu/nvidia", "1e99", "\x1b", "\n", *":;,./-01G "]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(["resources", "nvidia_gpu_devices", "isolation", "cgroup_parent"]),
    st.lists(st.sampled_from(PIECES), max_size=6).map("".join),
)
def test_any_text_is_understood_or_refused_in_a_line(name, text):
    message = ""
    try:
        assert Settings.parse({name: text}).differences({name: text}) == []
    except SettingsError as error:
        message = str(error)
    assert message.isprintable()
