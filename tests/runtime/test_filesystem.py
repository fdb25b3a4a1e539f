import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from asynccontainer import SpecError
from tests.support.site import first_output, launch, run, sh


@pytest.fixture
def rootfs(tmp_path):
    root = tmp_path / "root,with:odd\\ name"
    (root / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin/busybox")
    for name in ("sh", "cat", "ls", "rm"):
        (root / "bin" / name).symlink_to("busybox")
    return root


async def lines(engine, script, **fields):
    result = await run(engine, sh(script, **fields))
    assert result.exit_code == 0, (result.status.message, result.stderr)
    return result.stdout.decode().splitlines()


async def test_the_host_view_has_programs_and_nothing_private(engine):
    found = await lines(engine, "find /home /root /run /var /tmp -mindepth 1; ls /etc/shadow || :")
    assert sorted(found) == ["/var/run", "/var/tmp"]
    assert await lines(engine, "echo a | awk '{print $1}'; whoami") == ["a", "root"]


async def test_the_hosts_programs_cannot_be_changed(engine):
    result = await run(engine, sh("touch /usr/bin/planted"))
    assert b"Read-only file system" in result.stderr


async def test_writes_are_private_to_one_container(engine):
    await lines(engine, "echo a > /etc/planted; echo b > /tmp/planted")
    assert await lines(engine, "ls /etc/planted /tmp/planted || echo none") == ["none"]


async def test_a_rootfs_is_seen_through_a_layer_and_never_changed(engine, rootfs):
    before = sorted(rootfs.rglob("*"))
    found = await lines(engine, "rm /bin/cat; echo x > /new; ls /bin /new", rootfs=rootfs)
    assert "/new" in found
    assert "cat" not in found
    assert sorted(rootfs.rglob("*")) == before


@pytest.mark.parametrize("name", ["etc", "proc", "dev", "sys", "work"])
async def test_a_link_in_the_rootfs_leads_nowhere_outside(engine, rootfs, tmp_path, name):
    outside, source = tmp_path / "outside", tmp_path / "source"
    outside.mkdir()
    source.mkdir()
    (source / "file").write_text("inside\n")
    (rootfs / name).symlink_to(outside)
    spec = {"rootfs": rootfs, "volumes": [f"{source}:/work/sub"], "hostname": "box"}
    script = "cat /work/sub/file /etc/hostname /dev/null; ls -d /proc/1"
    assert await lines(engine, script, **spec) == ["inside", "box", "/proc/1"]
    assert list(outside.iterdir()) == []


async def test_volumes_of_directories_and_files(engine, tmp_path):
    directory, file = tmp_path / "a directory", tmp_path / "file"
    directory.mkdir()
    file.write_text("text\n")
    volumes = [f"{file}:/data/deep/file:ro", f"{directory}:/data", f"{file}:/usr/share/new/file"]
    script = "cat /data/deep/file /usr/share/new/file; echo out > out; ! echo x > deep/file"
    assert await lines(engine, script, volumes=volumes, workdir="/data") == ["text", "text"]
    assert (directory / "out").read_text() == "out\n"
    assert not Path("/usr/share/new").exists()


@pytest.mark.needs_root("it gives a directory to another user")
async def test_a_read_only_volume_keeps_its_owner_around_a_mount_that_it_lacks(engine, tmp_path):
    (project := tmp_path / "project").mkdir(0o750)
    (project / "file").write_text("text\n")
    os.chown(project, 1000, 1001)
    volumes = [f"{project}:/work:ro", f"{tmp_path}:/work/out"]
    seen = await lines(engine, "stat -c %u:%g /work; cat /work/file", volumes=volumes, user="1000")
    assert seen == ["1000:1001", "text"]


@pytest.mark.needs_root("it mounts a file system")
def test_r4_a_read_only_volume_covers_its_submounts(site):
    source = site.path / "source"
    (source / "below").mkdir(parents=True)
    spec = site.spec_file(sh("touch /v/a; touch /v/below/a", volumes=[f"{source}:/v:ro"]))
    script = """
        mount -t tmpfs tmpfs "$1/below"
        "$2" -m asynccontainer launch --rm "$3"; "$2" -m asynccontainer agent stop
    """
    command = ["unshare", "--mount", "sh", "-c", script, "-", source, sys.executable, spec]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stderr.count("Read-only file system") == 2


async def test_a_read_only_root_keeps_tmp_and_shm_writable(engine):
    script = "for d in / /etc /tmp /dev/shm; do touch $d/f 2> /dev/null && echo $d; done"
    assert await lines(engine, script, read_only=True, workdir="/new") == ["/tmp", "/dev/shm"]


async def test_shm_has_the_size_asked_for_and_is_private(engine):
    script = "head -c 512M /dev/zero > /dev/shm/big && echo full; exec sleep 600"
    writer = await launch(engine, sh(script, resources={"shm": "1G"}))
    assert await first_output(engine, writer.id) == b"full\n"
    assert await lines(engine, "ls /dev/shm") == []
    assert "big" not in os.listdir("/dev/shm")


@pytest.mark.needs_cgroup("memory")
async def test_shm_is_as_large_as_the_memory_cap_by_default(engine):
    size = "df --output=size -m /dev/shm | tail -1 | tr -d ' '"
    assert await lines(engine, size, resources={"memory": "64M"}) == ["64"]


async def test_the_kernels_file_systems_are_masked_and_read_only(engine):
    mounts = [line.split() for line in await lines(engine, "cat /proc/self/mounts")]
    kinds = {mount[1]: mount[2] for mount in mounts}
    modes = {mount[1]: mount[3].split(",")[0] for mount in mounts}
    masked = ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"]
    for path in filter(os.path.exists, masked):
        assert kinds[path] not in ("proc", "sysfs")
    assert (modes["/proc/sys"], modes["/sys"]) == ("ro", "ro")


async def test_dev_has_the_standard_nodes_and_terminals_work(engine):
    expected = "fd full mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero"
    assert await lines(engine, "ls /dev") == expected.split()
    assert await lines(engine, "script -qc tty /dev/null") == ["/dev/pts/0"]


@pytest.mark.needs_root("it makes a device node")
async def test_a_gpu_node_is_refused_as_a_device_whatever_its_name(engine, tmp_path):
    os.mknod(tmp_path / "harmless", stat.S_IFCHR | 0o600, os.makedev(195, 7))
    with pytest.raises(SpecError, match=r"resources\.gpus"):
        await run(engine, sh("true", devices=[tmp_path / "harmless"]))


async def test_the_hosts_mount_table_never_changes(engine, tmp_path):
    before = Path("/proc/self/mountinfo").read_text()
    await launch(engine, sh("exec sleep 600", volumes=[f"{tmp_path}:/v"]))
    assert Path("/proc/self/mountinfo").read_text() == before


async def test_removal_deletes_a_tree_deeper_than_any_path(engine, site):
    await lines(engine, "perl -e 'for (1..3000) { mkdir q(dd); chdir q(dd) }'")
    assert list(site.state_dir.glob("containers/*")) == []


async def test_a_restart_does_not_follow_a_link_that_the_last_try_made(engine, tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "private").mkdir()
    script = f"touch /b/seen; mv /a/inner /a/old; ln -s {tmp_path}/private /a/inner; exit 1"
    volumes = [f"{tmp_path}/outer:/a", f"{tmp_path}/outer/inner:/b"]
    result = await run(engine, sh(script, volumes=volumes, restart="on-failure:1"))
    assert "has become a link" in result.status.message
    assert list((tmp_path / "private").iterdir()) == []
