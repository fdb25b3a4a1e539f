"""Requests that no pool could meet, and those that only part of a pool can."""

import pytest

from asynccontainer import Containerizer, SpecError
from asynccontainer.gpu.devices import Device
from asynccontainer.gpu.pool import Pool
from asynccontainer.spec import parse_spec
from tests.support.driver import make_driver
from tests.support.site import sh


@pytest.mark.anyio
@pytest.mark.parametrize("gpus", [{"share": 0}, {"share": 0.5, "count": 2}], ids=str)
async def test_a_bad_share_lists_the_pool(site, gpus):
    site.settings["nvidia_driver_root"] = str(make_driver(site.path / "driver").root)
    spec, listed = sh("true", resources={"gpus": gpus}), "the pool has 2 x Mock H100"
    async with Containerizer(**site.settings) as engine:
        with pytest.raises(SpecError, match=listed):
            await engine.run(spec)
    refused = site.cli("launch", site.spec_file(spec))
    assert refused.returncode == 125
    assert listed in refused.stderr


def test_mps_passes_over_a_device_that_would_ignore_its_limits():
    old, new = (
        Device(index=index, uuid=f"GPU-{index}", minor=index, memory=1, compute_capability=version)
        for index, version in enumerate([(6, 1), (9, 0)])
    )
    request = parse_spec(sh("true", resources={"gpus": {"share": 0.5, "mps": True}}))
    assert Pool([old, new]).demand(request.resources.gpus).candidates == (new,)
