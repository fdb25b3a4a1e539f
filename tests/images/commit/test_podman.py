"""podman shows what we save file for file, and we load what it saves."""

import json
import os

import pytest

from tests.images.commit import scenario
from tests.images.commit.scenario import succeeds
from tests.images.layers import trees
from tests.images.test_real_images import PROVIDED, seen_by_podman, with_podman

pytestmark = pytest.mark.skipif(
    not os.environ.get("DEBIAN_ROOT"), reason="`make test-images` runs these"
)


def test_podman_has_the_files_that_the_container_had(site):
    image = scenario.base_image(site.path)
    script = scenario.CHANGES + "echo ready; sleep 600"
    flags = ("-d", "--name", "c", "--tmpfs", "/var/run/deep/scratch")
    succeeds(site.cli("run", "--network=none", *flags, image.reference, "sh", "-ec", script))
    assert site.popen("logs", "-f", "c").stdout.readline() == b"ready\n"
    pid = json.loads(succeeds(site.cli("inspect", "c")))["pid"]
    ours = trees.snapshot(f"/proc/{pid}/root", [*PROVIDED, "run/deep"])
    id = succeeds(site.cli("commit", "c", "mine")).strip()
    succeeds(site.cli("save", "-o", site.path / "mine.tar", "mine"))

    podmans = seen_by_podman(site.path, f"docker-archive:{site.path}/mine.tar")
    assert podmans.pop("srv/disk")["mode"] == "crw-rw-rw-"  # The store leaves devices out.
    for facts in ours.values():
        facts["mtime"] -= facts["mtime"] % 10**9
    ours["run"]["mtime"] = podmans["run"]["mtime"]  # Only a mount point changed it.
    assert ours == podmans

    succeeds(site.cli("tag", image.id, "base:1"))
    succeeds(site.cli("save", "-o", site.path / "both.tar", "mine", "base:1"))
    script = """
    podman load -q -i mine.tar >&2; podman load -q -i both.tar >&2
    podman image inspect --format 'sha256:{{.Id}}' docker.io/library/mine docker.io/library/base:1
    podman save -q -m -o docker.tar mine base:1; podman save -q --format oci-archive -o oci.tar mine
    """
    assert with_podman(site.path, script).split() == [id, image.id]
    succeeds(site.cli("rm", "-f", "c"))
    names = ["docker.io/library/mine:latest", "docker.io/library/base:1"]
    for archive, count in (("docker.tar", 2), ("oci.tar", 1)):
        succeeds(site.cli("prune", "--all"))
        assert succeeds(site.cli("load", "-i", site.path / archive)).split() == names[:count]
        assert (
            succeeds(site.cli("run", "--network=none", "--rm", "mine", "cat", "/srv/link"))
            == "deep\n"
        )
