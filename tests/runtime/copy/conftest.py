from contextlib import aclosing

import pytest

from asynccontainer import Containerizer, connect
from tests.support.site import sh


@pytest.fixture(params=[Containerizer, connect], ids=lambda way: way.__name__)
async def engine(request, site):
    async with request.param(**site.settings) as engine:
        yield engine


@pytest.fixture
def start(engine):
    """A container that has run the script, and then runs the `meanwhile` or has ended."""

    async def start(script=":", *, ended=False, meanwhile="exec sleep 600", **fields):
        rest = "" if ended else meanwhile
        box = await engine.launch(sh(f"set -e; {script}; echo up; {rest}", **fields))
        async with aclosing(box.logs(follow=True)) as chunks:
            assert (await anext(chunks)).data == b"up\n"
        if ended:
            await box.wait()
        return box

    return start
