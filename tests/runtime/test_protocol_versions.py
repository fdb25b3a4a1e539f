"""The engine asks a supervisor only for what its version of the protocol has."""

import os
import signal

import anyio
import pytest

from asynccontainer.engine.supervisor import Supervisor
from asynccontainer.linux.process import identify, open_process
from asynccontainer.runtime import protocol
from tests.support.site import launch, sh


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("version", "later_fields"), [(1, set()), (protocol.VERSION, {"group", "readers", "lingers"})]
)
async def test_an_adopted_supervisor_gets_only_the_fields_that_it_knows(version, later_fields):
    ours, theirs = protocol.pair()
    identity, greeted = identify(os.getpid()), anyio.Event()
    supervisor = Supervisor(identity, open_process(identity), ours, greeted.set)
    try:
        protocol.send(theirs, "hello", version=version, pid=os.getpid(), log_size=0, log_end=0)
        await greeted.wait()
        supervisor.send_signal(signal.SIGINT, to_group=True)
        supervisor.insist("hold", held=7, firm=False, lingers=False, readers=[])
        heard = protocol.receive(theirs) | protocol.receive(theirs)
    finally:
        supervisor.close()
        theirs.close()
    assert supervisor.version == version
    assert heard.keys() == {"kind", "descriptors", "number", "held", "firm", *later_fields}


@pytest.mark.anyio
async def test_a_real_supervisor_gives_its_version_when_it_is_adopted(site):
    async with site.engine() as engine:
        status = await launch(engine, sh("exec sleep 600"))
    async with site.engine() as engine:
        container = await engine._find(status.id)
        await container.changed.until(lambda: container.supervisor.started)
        assert container.supervisor.version == protocol.VERSION
