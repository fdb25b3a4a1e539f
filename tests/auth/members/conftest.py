"""Root runs these. Its agent serves real accounts."""

import pytest

from tests.support.needs import IS_ROOT
from tests.support.registry import require
from tests.support.team import Team


@pytest.fixture
def team(tmp_path):
    if not IS_ROOT:
        pytest.skip("needs root: it makes accounts")
    require("nsenter", "setpriv")
    team = Team(tmp_path)
    yield team
    assert team.close() == [], "the test left these behind"
