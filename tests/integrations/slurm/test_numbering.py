"""From Slurm's numbers to NVML's cards, for the layouts that the real Slurm here does not have."""

import os
import subprocess
import sys

import pytest

from asynccontainer.gpu.devices import Device, Slice
from asynccontainer.integrations.slurm.gres import own_gpus

FILES = "Name=gpu File=/dev/nvidia[0-2]"
SHUFFLED = (2, 0, 1)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(conf, minors, numbers, visible="0", denied=(), **more):
        monkeypatch.setattr(os, "access", lambda path, _: int(path.name[-1]) not in denied)
        (tmp_path / "gres.conf").write_text(conf)
        for minor in range(3):
            (tmp_path / f"nvidia{minor}").touch()
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        monkeypatch.setenv("SLURMD_NODENAME", "gpu09")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        cards = [Device(index=i, minor=m, uuid=f"GPU-{m}", **more) for i, m in enumerate(minors)]
        return [card.minor for card in own_gpus(cards, numbers, tmp_path)]

    return choose


@pytest.mark.parametrize(
    ("conf", "minors", "numbers", "wanted"),
    [
        (FILES, SHUFFLED, [0], [0]),
        ("AutoDetect=nvml", SHUFFLED, [0], [2]),
        (f"AutoDetect=nvml\nNodeName=cpu1,gpu[08-10] AutoDetect=off {FILES}", SHUFFLED, [0], [0]),
        (f"NodeName=gpu[1-9] {FILES}\nname=gpu file=/dev/nvidia[1,2] # 0", SHUFFLED, [0], [1]),
        ("Include other.conf", (0, 1, 2), [1], [1]),
        # NVML omits a card that has failed.
        (FILES, (1, 2), [0, 1], [1]),
        ("Name=gpu File=/dev/nvidia[1-2]", (0, 2), [0], []),
    ],
)
def test_a_number_finds_its_gpu(choose, conf, minors, numbers, wanted):
    assert choose(conf, minors, numbers) == wanted


def test_under_a_device_cgroup_the_gpus_that_open_are_the_jobs(choose):
    assert choose("AutoDetect=nvml", (1,), [2], denied=(0, 2)) == [1]
    assert choose("Name=gpu File=/dev/nvidia[1-2]", (0, 2), [0], denied=(1,)) == [2]


def test_a_uuid_is_believed_and_nothing_is_guessed(choose):
    assert choose("", SHUFFLED, [0], visible="GPU-1") == [1]
    mig = Slice(parent="GPU-9", number=0, profile="1g.10gb", gpu_instance=1, compute_instance=0)
    for cause, call in {
        "not in PCI order": lambda: choose("", SHUFFLED, [0]),
        "not all of them": lambda: choose("AutoDetect=nvml", (0, 1), [1]),
        "open more GPUs": lambda: choose("AutoDetect=nvml", (1,), [0]),
        "GPU 3 is not among": lambda: choose(FILES, SHUFFLED, [3]),
        "MIG slices": lambda: choose(FILES, SHUFFLED, [0], mig=mig),
    }.items():
        with pytest.raises(LookupError, match=cause):
            call()


def test_nothing_of_slurm_loads_on_a_login_node(site):
    program = (
        "import sys, asynccontainer.agent.daemon as m; "
        "m.Daemon({'state_dir': sys.argv[1]}, None, None)"
        "; print([name for name in sys.modules if 'slurm' in name or 'gres' == name[-4:]])"
    )
    command = [sys.executable, "-c", program, site.state_dir]
    assert subprocess.check_output(command, env=site.env | {"SLURM_JOB_ID": "7"}) == b"[]\n"
