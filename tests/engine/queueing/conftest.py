import pytest

from tests.support.driver import make_driver


@pytest.fixture
def pool(site):
    """Opens an engine with these GPUs, or with so many."""

    def open_engine(gpus, **settings):
        driver = make_driver(site.path / "driver", gpus=gpus)
        return site.engine(nvidia_driver_root=str(driver.root), **settings)

    return open_engine


@pytest.fixture
async def engine(pool):
    async with pool(2) as engine:
        yield engine
