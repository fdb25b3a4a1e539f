"""`resources.disk` is a hard cap that lasts, and `df` and `ps --size` say what is taken."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from asynccontainer import Containerizer, Error
from asynccontainer.isolators.filesystem import disk_cap
from asynccontainer.linux.descriptors import held
from asynccontainer.runtime import disk_image
from tests.engine.test_output_on_a_full_disk import SmallDisk
from tests.support.images import busybox_image, file, layer
from tests.support.needs import IS_ROOT
from tests.support.site import sh

MIB = 1 << 20
needs_root = pytest.mark.needs_root("it mounts a file system")
# Takes every block and every inode, and leaves the next start files to create.
FILL = """
    rm -f /etc/hostname; mkdir -p /many; cat /dev/zero >> /big
    i=0; while true > /many/$i; do i=$((i + 1)); done; stat -c %s /big
"""


def loop_devices(directory):
    """The loop devices whose file is, or was, beneath that directory."""
    found = []
    for each in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            found += [each.parts[3]] * each.read_text().startswith(str(directory))
    return found


def succeeded(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_root
def test_a_full_layer_keeps_its_files_through_cp_a_new_agent_a_start_and_a_commit(site, tmp_path):
    image = busybox_image(tmp_path / "layout").reference
    (note := tmp_path / "note").write_text("from outside\n")
    script = f"cat /note; echo run >> /runs; cat /runs; {FILL}"
    flags = ("--name", "box", "--network", "none", "--storage-opt", "size=8m")
    succeeded(site.cli("create", *flags, image, "sh", "-c", script))
    succeeded(site.cli("cp", note, "box:/note"))
    first = site.cli("start", "-a", "box")
    *lines, written = succeeded(first).splitlines()
    assert lines == ["from outside", "run"]
    assert 6 * MIB < int(written) < 8 * MIB
    assert "No space left" in first.stderr

    succeeded(site.cli("agent", "stop"))
    succeeded(site.cli("cp", "box:/runs", tmp_path / "runs"))
    assert (tmp_path / "runs").read_text() == "run\n"
    assert "from outside\nrun\nrun\n" in succeeded(site.cli("start", "-a", "box"))

    succeeded(site.cli("commit", "box", "saved"))
    assert succeeded(site.cli("run", "--rm", *flags[2:4], "saved", "cat", "/runs")) == "run\nrun\n"

    (stored,) = site.state_dir.glob("containers/*/disk.img")
    assert stored.stat().st_blocks * 512 >= stored.stat().st_size == 8 * MIB
    assert str(site.state_dir) not in Path("/proc/self/mountinfo").read_text()
    succeeded(site.cli("agent", "stop"))
    assert loop_devices(site.state_dir) == []


@needs_root
@pytest.mark.anyio
async def test_all_who_open_a_capped_layer_at_once_share_one_file_system(site):
    def device_of(directory):
        with held(disk_image.open_upper(str(directory))) as upper:
            assert "mark" in os.listdir(upper)
            return os.fstat(upper).st_dev, loop_devices(directory)

    async with Containerizer(**site.settings) as engine:
        box = await engine.launch(sh("exec sleep 600", resources={"disk": "8M"}, sandbox="/box"))
        await box.write_file("/mark", b"x" * MIB)
        await box.write_file("/box/data", b"x" * 2 * MIB)
        refused = await box.exec("head -c 6M /dev/zero > /box/more; s=$?; rm /box/more; exit $s")
        assert b"No space left" in refused.stderr
        size = await box.size()
        assert (size.layer // MIB, size.sandbox // MIB, size.cap) == (1, 2, 8 * MIB)
        directory = site.state_dir / "containers" / box.id
        with ThreadPoolExecutor(4) as threads:
            assert len({each for each, _ in threads.map(device_of, [directory] * 8)}) == 1
            await box.stop(0)
            assert all(len(each) == 1 for _, each in threads.map(device_of, [directory] * 24))
        assert await box.read_file("/box/data") == b"x" * 2 * MIB
        await box.remove()


@needs_root
def test_a_capped_container_waits_for_room_and_an_impossible_one_is_refused(site, gate):
    disk = SmallDisk(site, gate)
    disk.fill()
    spec = json.dumps(sh("echo ran", resources={"disk": "8M"})).encode()
    disk.client.submit(spec, "/", "spec", name="box", lifetime="kept")
    waiting = disk.client.call("launched", ref="box")
    assert waiting["message"].startswith("waiting for the host: cannot make a disk image of 8")
    disk.free()
    assert disk.client.call("wait", ref="box")["exit_code"] == 0
    huge = site.cli("launch", site.spec_file(sh("true", resources={"disk": "1000T"})))
    assert "whole file system" in huge.stderr
    disk.client.call("remove", ref="box")


@needs_root
def test_a_host_without_mkfs_names_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cap, "_PROGRAM_DIRECTORIES", str(tmp_path))
    with pytest.raises(Error, match="install e2fsprogs"):
        disk_cap.check_can_cap(8 * MIB, tmp_path)


@pytest.mark.skipif(IS_ROOT, reason="needs an ordinary user: see `make test-rootless`")
def test_without_root_a_cap_is_refused_with_the_reason(site):
    done = site.cli("launch", site.spec_file(sh("true", resources={"disk": "8M"})))
    assert done.returncode
    assert "cannot enforce resources.disk" in done.stderr
    assert "only root may mount" in done.stderr


def test_df_and_ps_count_each_byte_once(site, tmp_path):
    shared = layer(file("shared", os.urandom(4 * MIB)))
    one = busybox_image(tmp_path / "one", shared).reference
    two = busybox_image(tmp_path / "two", shared, layer(file("extra", b"x" * MIB))).reference
    script = """
        mkdir /shut; head -c 2097152 /dev/zero > /shut/a; ln /shut/a /b; ln -s / /up
        truncate -s 1G /sparse; chown 7 /shut; chmod 0 /shut
        head -c 3145728 /dev/zero > /data/kept; head -c 1048576 /dev/zero
    """
    flags = ("--network", "none", "-v", "data:/data")
    site.cli("run", *flags, "--name", "box", one, "sh", "-c", script, stdout=subprocess.DEVNULL)
    succeeded(site.cli("pull", two))

    (listed,) = json.loads(succeeded(site.cli("ps", "-a", "--size", "--json")))
    assert (listed["size"]["layer"] // MIB, listed["size"]["is_complete"]) == (2, True)
    usage = json.loads(succeeded(site.cli("df", "--json")))
    total = usage["total"]
    assert [total[kind] // MIB for kind in ("containers", "logs", "volumes")] == [2, 1, 3]
    assert (total["images"] - listed["size"]["image"]) // MIB == 1
    assert list(usage["owners"].values()) == [total]
    assert "SIZE" in succeeded(site.cli("ps", "-as"))
    header, row = succeeded(site.cli("df")).splitlines()
    assert header.split() == ["OWNER", "IMAGES", "CONTAINERS", "LOGS", "VOLUMES", "TOTAL"]
    assert "3 MiB" in row
