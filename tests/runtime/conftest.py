import pytest


@pytest.fixture
async def engine(site):
    async with site.engine() as engine:
        yield engine
