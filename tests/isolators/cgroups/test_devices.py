import os
import stat

import pytest

from tests.isolators.cgroups.inspection import let_finish
from tests.support.site import launch, output, run, sh

# Majors 60 to 63 are kept for local use and have no driver, so an allowed node gives ENXIO.
NODES = {
    "null": (stat.S_IFCHR, 1, 3),
    "granted": (stat.S_IFCHR, 60, 1),
    "other-minor": (stat.S_IFCHR, 60, 2),
    "other-major": (stat.S_IFCHR, 61, 1),
    "block": (stat.S_IFBLK, 60, 1),
}
DENIED, NO_DRIVER = "Operation not permitted", "No such device or address"
PROBE = "cd /nodes; for node in *; do cat $node && echo $node: opened; done 2>&1"


@pytest.fixture
def nodes(site):
    directory = site.path / "nodes"
    directory.mkdir()
    for name, (kind, major, minor) in NODES.items():
        os.mknod(directory / name, kind | 0o666, os.makedev(major, minor))
    return directory


def answers(printed):
    return dict(line.removeprefix("cat: ").split(": ") for line in printed.decode().splitlines())


@pytest.mark.parametrize("capabilities", [{}, {"add": ["ALL"]}], ids=["default", "all"])
@pytest.mark.needs_root("only root has the device filter")
async def test_devices_are_denied_by_default(site, nodes, capabilities):
    spec = sh(PROBE, volumes=[f"{nodes}:/nodes"], capabilities=capabilities)
    async with site.engine() as engine:
        result = await run(engine, spec)
    assert answers(result.stdout) == dict.fromkeys(NODES, DENIED) | {"null": "opened"}


@pytest.mark.needs_root("only root has the device filter")
async def test_exactly_the_granted_device_is_allowed_even_with_no_engine(site, nodes):
    os.mkfifo(gate := site.path / "gate")
    volumes = [f"{nodes}:/nodes", f"{gate}:/gate"]
    spec = sh(f"read _ < /gate; {PROBE}", volumes=volumes, devices=[str(nodes / "granted")])
    async with site.engine() as engine:
        status = await launch(engine, spec)
    await let_finish(status.pid, gate)
    async with site.engine() as engine:
        printed = await output(engine, status.id)
    expected = dict.fromkeys(NODES, DENIED) | {"null": "opened", "granted": NO_DRIVER}
    assert answers(printed) == expected


@pytest.mark.needs_root("only root has the device filter")
async def test_a_node_made_inside_cannot_be_opened(site):
    (directory := site.path / "nodes").mkdir()
    script = f"mknod /nodes/made c 60 2 && {PROBE}"
    spec = sh(script, volumes=[f"{directory}:/nodes"], capabilities={"add": ["MKNOD"]})
    async with site.engine() as engine:
        assert answers((await run(engine, spec)).stdout) == {"made": DENIED}


async def test_the_usual_devices_work(site):
    script = "head -qc1 /dev/zero /dev/random /dev/urandom /dev/full > /dev/null && : <> /dev/ptmx"
    async with site.engine() as engine:
        result = await run(engine, sh(script))
    assert (result.exit_code, result.stderr) == (0, b"")
