import pytest

from asynccontainer.linux.paths import remove_tree
from tests.images.layers.stack import Stack
from tests.support.needs import IS_ROOT


@pytest.fixture
def stack(tmp_path):
    if not IS_ROOT:
        pytest.skip("needs root: it unpacks and mounts layers in the test's own process")
    yield Stack(tmp_path / "layers")
    remove_tree(tmp_path / "layers")
