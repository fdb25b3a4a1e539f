import os
import tempfile
from pathlib import Path

import pytest

from tests.integrations.slurm.cluster import UNPACKED, Cluster
from tests.support.site import ONLY_V2


@pytest.fixture(scope="session", params=["confined", "loose"])
def slurm(request):
    """Confined: proctrack/cgroup and ConstrainDevices. Loose: proctrack/pgid and no cgroups."""
    if os.environ.get("TEST_SLURM") != "1":
        pytest.skip("needs Slurm: run `make test-slurm`")
    assert os.geteuid() == 0, "only root can run Slurm"
    assert UNPACKED.exists(), "run `make test-slurm`, which unpacks Slurm and munge"
    if request.param == "confined" and ONLY_V2:
        pytest.skip("Slurm's plugin for cgroup v2 needs a systemd inside the test's namespaces")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        cluster = Cluster(Path(folder), confined=request.param == "confined")
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture(autouse=True)
def show_logs(request):
    """The logs go with the cluster. pytest shows this output only for a test that failed."""
    if "slurm" not in request.fixturenames:
        yield
        return
    cluster = request.getfixturevalue("slurm")
    yield
    print(cluster.sh("squeue; tail -n 30 ../slurmctld.log ../slurmd.log").stdout)
