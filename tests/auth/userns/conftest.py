"""Root runs these, and an unprivileged account runs every command and agent in them."""

import pytest

from tests.support.gate import Gate
from tests.support.needs import IS_ROOT
from tests.support.registry import require
from tests.support.site import UserSite


@pytest.fixture(params=["subordinate", "single"])
def site(request, tmp_path):
    if not IS_ROOT:
        pytest.skip("needs root: it makes an account")
    require("nsenter", "setpriv", "newuidmap")
    site = UserSite(tmp_path, subordinate=request.param == "subordinate")
    yield site
    assert site.close() == [], "the test left these behind"


@pytest.fixture
def gate(site):
    gate = Gate(site.path / "gate")
    site.account.give(gate.path)
    site.account.give(gate.path / "marks")
    return gate
