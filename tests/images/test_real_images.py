"""Images that podman, umoci and skopeo wrote look the same in a container as in podman."""

import json
import os
import subprocess
import sys
from unittest.mock import ANY

import pytest

from asynccontainer.linux.paths import remove_tree
from tests.images.layers import trees
from tests.support.registry import Registry, skopeo_copy, tool
from tests.support.site import launch

DEBIAN_ROOT = os.environ.get("DEBIAN_ROOT")

pytestmark = [
    pytest.mark.skipif(not DEBIAN_ROOT, reason="`make test-images` runs these"),
    pytest.mark.timeout(600),
]

# Every container gets these, whatever its image has.
PROVIDED = ["dev", "proc", "sys", "etc/hostname", "etc/hosts", "etc/resolv.conf"]

UNSHARE = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# podman keeps locks and notes in these directories, wherever its storage is.
PODMAN = """
for shared in /run /dev/shm /var/lib; do mount -t tmpfs tmpfs $shared; done
podman() {
    command podman --root "$PWD/podman" --runroot /run/podman --storage-driver overlay \
        --cgroup-manager cgroupfs --events-backend none "$@"
}
"""

CHANGES = """
rm -r usr/share/doc usr/bin/perl etc/motd
rm -r etc/apt && mkdir etc/apt && echo new > etc/apt/only
rm etc/os-release && mkdir etc/os-release && echo inside > etc/os-release/file
echo secret > srv/setuid && chown 1000:2000 srv/setuid && chmod 6750 srv/setuid
ln srv/setuid opt/second-name
mkfifo -m 620 srv/pipe
truncate -s 8M srv/sparse && echo end >> srv/sparse
long="srv/$(printf 'é%.0s' $(seq 100))" && mkdir -m 2775 "$long" && echo deep > "$long/a b"
cp -a usr/bin/ping srv/ping
chmod 700 var/log
"""


# podman refuses what umoci writes for this.
DIRECTORY_TO_SYMLINK = "rm -r usr/share/perl5 && ln -s ../lib usr/share/perl5"


def with_podman(directory, script, *arguments):
    done = subprocess.run(
        [*UNSHARE, "sh", "-ec", PODMAN + script, "sh", *arguments],
        cwd=directory,
        env={"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def seen_by_podman(directory, image):
    """The image's files, pulled into a storage of their own."""
    (directory := directory / "viewer").mkdir()
    start = directory.stat().st_mtime_ns
    script = 'root=$(podman image mount "$(podman pull -q "$1")"); "$2" "$3" "$root" $4'
    listing = with_podman(
        directory, script, image, sys.executable, trees.__file__, " ".join(PROVIDED)
    )
    remove_tree(directory)
    tree = json.loads(listing)
    for path, facts in tree.items():
        # A directory that a layer only implies is as old as the pull. /etc gets the provided files.
        if facts["mode"][0] == "d" and (facts["mtime"] >= start or path == "etc"):
            facts["mtime"] = ANY
    return tree


async def assert_same(site, image, expected):
    async with site.engine() as engine:
        status = await launch(engine, {"image": image, "command": ["sleep", "600"]})
        found = trees.snapshot(f"/proc/{status.pid}/root", PROVIDED)
        await engine.remove(status.id, force=True)
    assert found.keys() == expected.keys()
    assert {path: facts for path, facts in found.items() if facts != expected[path]} == {}

    assert len(found) > 4000
    assert found["usr/bin/su"]["mode"] == "-rwsr-xr-x"
    assert "security.capability" in found["usr/bin/ping"]["xattrs"]
    assert (found["srv/setuid"]["owner"], found["srv/setuid"]["links"]) == ([1000, 2000], 2)
    assert [path for path in found if path.startswith("etc/apt/")] == ["etc/apt/only"]
    assert "usr/share/doc" not in found


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    yield directory
    remove_tree(directory)


@pytest.fixture(scope="module")
def by_podman(work):
    script = """
    podman import -q "$1" localhost/base
    podman create -q --name changed --network none --ulimit host localhost/base true
    (cd "$(podman mount changed)" && eval "$2")
    podman commit -q changed localhost/debian
    podman save -q --format docker-archive -o docker.tar localhost/debian
    podman save -q --format oci-archive -o oci.tar localhost/debian
    """
    with_podman(work, script, DEBIAN_ROOT, CHANGES + DIRECTORY_TO_SYMLINK)
    return seen_by_podman(work, f"docker-archive:{work}/docker.tar")


@pytest.fixture(scope="module")
def by_umoci(work):
    image = ("--image", f"{work}/umoci:v1")
    tool("umoci", "init", "--layout", work / "umoci")
    tool("umoci", "new", *image)
    tool("umoci", "raw", "add-layer", *image, DEBIAN_ROOT)
    tool("umoci", "unpack", *image, work / "bundle")
    tool("sh", "-ec", CHANGES, cwd=work / "bundle/rootfs")
    tool("umoci", "repack", *image, work / "bundle")
    # `insert` writes no padding after its last file.
    tool("umoci", "insert", *image, "--opaque", work / "bundle/rootfs/etc/apt", "/etc/pam.d")
    tool("umoci", "insert", *image, "--whiteout", "/usr/games")
    return seen_by_podman(work, f"oci:{work}/umoci:v1")


@pytest.mark.parametrize("archive", ["docker", "oci"])
async def test_an_image_that_podman_saved(site, work, by_podman, archive):
    await assert_same(site, f"{archive}-archive:{work}/{archive}.tar", by_podman)


async def test_an_image_that_umoci_wrote(site, work, by_umoci):
    await assert_same(site, f"oci:{work}/umoci:v1", by_umoci)


async def test_an_image_that_skopeo_compressed_with_zstd(site, work, by_podman):
    layout = f"oci:{site.path}/layout:v1"
    skopeo_copy(f"docker-archive:{work}/docker.tar", layout, "--dest-compress-format", "zstd")
    await assert_same(site, layout, by_podman)


async def test_an_image_that_skopeo_pushed_in_dockers_format(site, work, by_umoci):
    with Registry(site.path / "registry") as registry:
        image = registry.push(f"{work}/umoci:v1", "debian:v1", "--format", "v2s2")
        await assert_same(site, image, by_umoci)
