import shutil

import pytest

from tests.isolators.network.traffic import Servers
from tests.isolators.network.world import HostSite, World
from tests.support import needs


@pytest.fixture
def world(tmp_path):
    if not needs.IS_ROOT:
        pytest.skip("needs root: only root can build a bridge")
    if not all(map(shutil.which, ["ip", "nft", "nsenter"])):
        needs.unavailable("needs iproute2, nftables and util-linux")
    world = World(tmp_path / "world")
    yield world
    world.close()


@pytest.fixture
def host_site(world, tmp_path):
    """A site inside the world's host, where it may leave no link and no rule."""
    site = HostSite(tmp_path / "site", world.host)
    yield site
    assert site.close() == [], "the test left these behind"
    assert world.host.run("nft list ruleset; ip link show type bridge") == ""


@pytest.fixture
def servers():
    servers = Servers()
    yield servers
    servers.close()
