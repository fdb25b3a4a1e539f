"""Docker's containers wait out the host's faults too."""

import pytest

from tests.backends.docker.test_daemon import DOCKER
from tests.engine.test_deferrals import until_deferred
from tests.support.dockerd import IMAGE
from tests.support.site import launch, output, sh

pytestmark = pytest.mark.anyio


async def test_a_request_waits_for_its_volume_and_looks_for_its_image_again(dockerd, site):
    (source := site.path / "data").mkdir()
    site.settings["resources"] = "cpus:1"
    resources = {"cpus": 1}
    first = dockerd("create", IMAGE, "true").strip()
    dockerd("commit", first, "passing")
    spec = sh("echo ran", volumes=[f"{source}:/d"], resources=resources, **DOCKER)
    async with site.engine() as engine:
        holder = await launch(engine, sh("exec sleep 600", resources=resources))
        waiting = await launch(engine, spec | {"image": "passing"})
        assert waiting.state == "queued"
        source.rmdir()
        dockerd("rmi", "passing")
        dockerd("commit", "--message=another", first, "passing")
        dockerd("rm", first)
        await engine.stop(holder.id, 0)
        assert str(source) in (await until_deferred(engine, waiting.id)).message
        source.mkdir()
        assert await output(engine, waiting.id) == b"ran\n"
    dockerd("rmi", "passing")
