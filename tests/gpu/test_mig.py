"""MIG slices, from NVML to the nodes that a real container may open."""

import pytest

from asynccontainer.errors import Error, SettingsError
from asynccontainer.gpu.devices import Slice
from asynccontainer.gpu.discovery import discover
from asynccontainer.gpu.driver.nodes import slice_nodes
from asynccontainer.settings import Settings, sources
from tests.gpu.harness import ask, hold
from tests.support.driver import CAPABILITIES, GIB, MockGpu, MockSlice, make_driver
from tests.support.site import run, sh

SMALL, LARGE = MockSlice("1g.10gb"), MockSlice("3g.40gb", gpu_instance=5)
PARENT = MockGpu(minor=2, slices=[SMALL, None, LARGE], faults={"memory": "no_permission"})
PLAIN = MockGpu(minor=0)
# With no driver in the kernel, a node that the cgroup allows gives ENXIO, and any other EPERM.
PROBE = """for node in /mnt/nvidia[0-9]* /mnt/nvidia-caps/*; do
    case $( (: < $node) 2>&1 ) in *"not permitted"*) ;; *) echo ${node##*/} ;; esac
done
echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia[0-9]* /dev/nvidia-caps/*"""


@pytest.fixture
def driver(tmp_path):
    return make_driver(tmp_path / "driver", gpus=[PARENT, PLAIN])


async def discovered(driver, **settings):
    given = sources.gather({"nvidia_driver_root": driver.root, **settings})
    return (await discover(Settings.parse(given))).pool.devices


async def test_slices_are_found_past_a_gap_and_a_parent_that_hides_its_memory(driver):
    parent, small, large, plain = await discovered(driver)
    assert [device.grantable for device in (parent, small, large, plain)] == [
        False,
        True,
        True,
        True,
    ]
    assert (parent.problem, large.label, large.minor, large.memory) == (None, "0:2", 2, 40 * GIB)
    assert large.mig == Slice(
        parent=PARENT.uuid,
        number=2,
        profile="3g.40gb",
        gpu_instance=5,
        compute_instance=0,
        capability_minors=(318, 319),
    )


async def test_the_parent_is_never_granted_but_its_slices_and_the_plain_gpu_are(start):
    isolator = start()
    assert (await hold(isolator, "all")).gpus == [PLAIN.uuid]
    for device in (0, PARENT.uuid):
        with pytest.raises(Error, match="MIG"):
            await ask(isolator, {"devices": [device]})
    assert (await hold(isolator, {"mig": "3g.40gb"})).gpus == [LARGE.uuid]
    assert (await hold(isolator, {"devices": [SMALL.uuid]})).gpus == [SMALL.uuid]


@pytest.mark.parametrize(
    ("devices", "labels"),
    [
        ("0", ["0", "0:0", "0:2"]),
        (PARENT.uuid, ["0", "0:0", "0:2"]),
        (f"{LARGE.uuid},1", ["0:2", "1"]),
        ("0:0", ["0:0"]),
    ],
    ids=["index", "parent", "slice", "label"],
)
async def test_the_pool_can_be_restricted_to_a_parent_or_a_slice(driver, devices, labels):
    assert [
        device.label for device in await discovered(driver, nvidia_gpu_devices=devices)
    ] == labels


async def test_restricting_the_pool_to_an_unknown_slice_lists_the_slices(driver):
    with pytest.raises(SettingsError, match=r"(?s)0:1 is not in.*3g\.40gb"):
        await discovered(driver, nvidia_gpu_devices="0:1")


async def test_a_slice_without_its_capabilities_spoils_no_other(driver):
    missing = driver.root / CAPABILITIES / "gpu2/mig/gi5/ci0/access"
    missing.unlink()
    _, small, large, _ = await discovered(driver)
    assert small.grantable
    assert large.problem == f"cannot read {missing}: No such file or directory"


async def test_a_gpu_whose_mig_mode_is_unknown_is_not_granted(driver):
    driver.configure([MockGpu(faults={"mig": "unknown"})])
    assert [device.grantable for device in await discovered(driver)] == [False]


@pytest.mark.needs_root("only root can make the mock driver's nodes")
async def test_compute_instances_share_their_gpu_instances_node(driver):
    halves = [MockSlice("1c.2g.20gb", gpu_instance=1, compute_instance=n) for n in (0, 1)]
    driver.configure([MockGpu(slices=halves)])
    nodes = slice_nodes(driver.root, driver.root / "dev", await discovered(driver))
    assert [node.minor for node in nodes] == [12, 13, 14]


@pytest.mark.needs_root("only root has the device filter")
async def test_a_slices_holder_opens_the_parent_and_its_own_capabilities_only(site, driver):
    site.settings["nvidia_driver_root"] = str(driver.root)

    async def probe(gpus):
        spec = sh(PROBE, resources={"gpus": gpus}, volumes=[f"{driver.root}/dev:/mnt"])
        result = await run(engine, spec)
        assert result.exit_code == 0, (result.status.message, result.stderr)
        return result.stdout.decode().split()

    async with site.engine() as engine:
        assert await probe({"mig": "3g.40gb"}) == [
            *("nvidia2", "nvidia-cap318", "nvidia-cap319", LARGE.uuid, "/dev/nvidia2"),
            *("/dev/nvidia-caps/nvidia-cap318", "/dev/nvidia-caps/nvidia-cap319"),
        ]
        assert await probe(1) == ["nvidia0", PLAIN.uuid, "/dev/nvidia0", "/dev/nvidia-caps/*"]
