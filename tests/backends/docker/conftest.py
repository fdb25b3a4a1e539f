import os

import pytest

from tests.support.dockerd import Dockerd


@pytest.fixture(scope="session")
def _dockerd():
    if os.environ.get("TEST_DOCKER") != "1":
        pytest.skip("needs a dockerd, which `make test-docker` starts")
    daemon = Dockerd()
    try:
        daemon.boot()
        yield daemon
    finally:
        daemon.close()


@pytest.fixture
def dockerd(_dockerd, site, monkeypatch):
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)
    site.settings["docker"] = _dockerd.command
    _dockerd.forget()
    return _dockerd
