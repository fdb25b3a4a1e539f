"""What only a real GPU can show. It needs no network, and runs this interpreter in containers.

ASYNCCONTAINER_NVIDIA_DRIVER_ROOT names a driver that is not in a usual place.
"""

import glob
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agents import kill_agent

DRIVER_ROOT = os.environ.get("ASYNCCONTAINER_NVIDIA_DRIVER_ROOT")
HAS_GPU = glob.glob("/dev/nvidia[0-9]*") or glob.glob("/proc/driver/nvidia/gpus/*")
COMPUTE = (Path(__file__).parent / "compute.py").read_text()
USR = Path("/usr")  # Containers see it anyway.
SUM = sum(number**2 for number in range(256))
TORCH = "import torch; x = torch.ones(64, 64, device='cuda'); print(int((x @ x).sum()))"

pytestmark = [
    pytest.mark.skipif(
        not (DRIVER_ROOT or HAS_GPU),
        reason="this host has no NVIDIA GPU",
    ),
    pytest.mark.timeout(300),
]


@pytest.fixture
def agent(site):
    if DRIVER_ROOT:
        site.settings["nvidia_driver_root"] = DRIVER_ROOT
    return site.start_agent()


@pytest.fixture
def pool(site, agent):
    listed = site.cli("gpus", "--json")
    assert listed.returncode == 0, listed.stderr
    whole = [gpu for gpu in json.loads(listed.stdout) if not (gpu["mig"] or gpu["partitioned"])]
    if not whole and json.loads(listed.stdout):
        pytest.skip("every GPU of this host is in MIG mode")
    uuids = [gpu["uuid"] for gpu in whole if gpu["healthy"]]
    assert uuids, launch(site, {"command": ["true"], "resources": {"gpus": 1}}).stderr
    return uuids


def python(script, *arguments, gpus=1, volumes=(), **fields):
    """A spec that runs this interpreter, with its packages at their usual paths."""
    packages = [path for path in sys.path if os.path.isabs(path) and os.path.isdir(path)]
    program = os.path.realpath(sys.executable)
    folders = {Path(path) for path in (*packages, sys.base_prefix, os.path.dirname(program))}
    folders = folders - {Path("/")} | {USR}
    outermost = [str(each) for each in sorted(folders - {USR}) if not folders & set(each.parents)]
    shared = [{"source": path, "target": path, "read_only": True} for path in outermost]
    return {
        "command": [program, "-c", script, *arguments],
        "env": {"PYTHONPATH": ":".join(packages)},
        "resources": {"gpus": gpus},
        "volumes": [*shared, *volumes],
        **fields,
    }


def launch(site, spec):
    return site.cli("launch", "--rm", site.spec_file(spec))


def output(site, spec):
    result = launch(site, spec)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_nvidia_smi_lists_exactly_the_granted_gpus(site, pool):
    for granted in [pool, *([uuid] for uuid in pool)]:
        spec = {"command": ["nvidia-smi", "-L"], "resources": {"gpus": {"devices": granted}}}
        assert sorted(re.findall(r"GPU-[0-9a-f-]+", output(site, spec))) == sorted(granted)


def test_cuda_computes_on_each_gpu(site, pool):
    for uuid in pool:
        assert output(site, python(COMPUTE, gpus={"devices": [uuid]})) == f"1 GPU: {SUM}\n"


def test_pytorch_computes_with_a_grant_and_only_then(site, pool):
    torch = importlib.util.find_spec("torch")
    if torch is None or not list(Path(torch.origin).parent.glob("lib/libtorch_cuda*")):
        pytest.skip("this interpreter has no PyTorch with CUDA")
    assert output(site, python(TORCH)) == f"{64**3}\n"
    available = "import torch; print(torch.cuda.is_available())"
    assert output(site, python(available, gpus=0)) == "False\n"


def test_without_a_grant_nvidia_smi_and_cuda_fail(site, pool):
    listed = launch(site, {"command": ["nvidia-smi", "-L"]})
    assert listed.returncode not in (0, 125), listed.stderr
    assert "GPU-" not in listed.stdout
    computed = launch(site, python(COMPUTE, gpus=0))
    assert (computed.returncode, computed.stdout) == (1, "")
    assert re.search("libcuda.so.1|cuInit failed", computed.stderr), computed.stderr


def test_without_a_grant_the_kernel_denies_the_hosts_own_nodes(site, pool):
    dev = next(path for path in (f"{DRIVER_ROOT or ''}/dev", "/dev") if os.path.isdir(path))
    nodes = [*glob.glob(f"{dev}/nvidia[0-9]*"), f"{dev}/nvidiactl"]
    spec = {
        "command": "for node in /mnt/*; do (: < $node) 2>&1; done; true",
        "volumes": [f"{node}:/mnt/{os.path.basename(node)}" for node in nodes],
    }
    assert output(site, spec).count("Operation not permitted") == len(nodes)


def test_a_computation_survives_the_agents_death_and_keeps_its_gpu(site, agent, pool):
    signals = site.path / "signals"
    signals.mkdir()
    spec = python(COMPUTE, "/signals/finish", volumes=[f"{signals}:/signals"], name="survivor")
    assert site.cli("launch", "-d", site.spec_file(spec)).returncode == 0
    with site.popen("logs", "-f", "survivor", stdout=subprocess.PIPE) as following:
        first = following.stdout.readline()
        following.kill()
    assert first.decode() == f"1 GPU: {SUM}\n"
    before = json.loads(site.cli("inspect", "survivor").stdout)

    kill_agent(site, agent)
    site.start_agent()
    assert json.loads(site.cli("inspect", "survivor").stdout) == before
    rival = {"command": ["true"], "resources": {"gpus": {"devices": before["gpus"]}}}
    assert launch(site, rival | {"queue_timeout": 0}).returncode == 125

    (signals / "finish").touch()
    assert site.cli("wait", "survivor").returncode == 0
    assert site.cli("logs", "survivor").stdout == f"1 GPU: {SUM}\nstill: {SUM}\n"
    assert launch(site, rival).returncode == 0
