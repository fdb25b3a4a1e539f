"""Docker's flags for an ordinary user."""

import os

from tests.support.images import busybox_image


def test_the_hosts_ipc_a_tmpfs_and_a_named_volume(site):
    image = busybox_image(site.path / "layout").reference
    flags = ["--rm", "--net=none", "--ipc=host", "--tmpfs=/t", "-v", "cache:/c", "-u", "app"]
    script = "touch /t/a /c/a && readlink /proc/self/ns/ipc"
    done = site.cli("run", *flags, image, "sh", "-c", script)
    assert (done.returncode, done.stdout.strip()) == (0, os.readlink("/proc/self/ns/ipc")), (
        done.stderr
    )
    assert (site.state_dir / "volumes/cache/a").exists()
