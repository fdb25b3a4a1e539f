"""Creating and pausing containers of a real dockerd, which are never started twice."""

import pytest

from asynccontainer import Error
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.backends.docker.test_daemon import DOCKER
from tests.support.site import first_output, sh

pytestmark = pytest.mark.anyio


async def test_docker_pauses_a_container_and_refuses_to_start_it_again(dockerd, site):
    spec = parse_spec(sh("trap 'exit 0' TERM; echo up; sleep 600 & wait", **DOCKER))
    async with site.engine() as engine:
        id = (await engine.submit(spec, id=new_id(), start=False)).id
        assert (await engine.launched(id)).state == "created"
        await engine.start(id, id=new_id())
        await first_output(engine, id)
        with pytest.raises(Error, match="cannot be started again"):
            await engine.restart(id, id=new_id())
        assert (await engine.pause(id)).state == "paused"
        assert "/bin/sh" in [each.command[0] for each in await engine.top(id)]
        assert (await engine.unpause(id)).state == "running"
        await engine.pause(id)
    async with site.engine() as engine:
        assert (await engine.status(id)).state == "paused"
        end = await engine.stop(id, 600)
        assert (end.reason, end.exit_code) == ("stopped", 0)
        with pytest.raises(Error, match="cannot be started again"):
            await engine.start(id, id=new_id())
