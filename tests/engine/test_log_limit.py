"""The log's ring, and the readers that hold a container up."""

import pytest

from asynccontainer.agent.protocol import new_id
from asynccontainer.spec import parse_spec
from tests.support.site import sh

MIB = 1 << 20
LINES = 3_000_000
NUMBERS = "".join(f"{number}\n" for number in range(1, LINES + 1)).encode()


@pytest.mark.anyio
async def test_an_attached_reader_gets_every_byte_across_a_restart(site):
    spec, id = parse_spec(sh(f"seq {LINES}", log_limit="4M")), new_id()
    async with site.engine() as engine:
        await engine.submit(spec, id=id, attached=True)
        chunks = engine.logs(id, follow=True, hold=True)
        first = await anext(chunks)
        await chunks.aclose()
    async with site.engine() as engine:
        assert (await engine.status(id)).state == "running"
        chunks = engine.logs(id, offset=first.offset, follow=True, hold=True)
        rest = [chunk.data async for chunk in chunks]
    assert b"".join([first.data, *rest]) == NUMBERS
