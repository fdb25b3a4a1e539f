"""What goes missing or runs short while a container is queued, and what no wait can cure."""

import asyncio
import errno
import json
import os
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from asynccontainer.auth.userns import remove_any_tree
from asynccontainer.client.blocking import Client
from asynccontainer.engine.deferrals import error_of
from asynccontainer.engine.provisioning import Room
from asynccontainer.errors import HostError, NoSpaceError
from asynccontainer.runtime.init.command import _exec_failure
from asynccontainer.settings import sources
from asynccontainer.spec import parse_spec
from tests.engine.test_deferrals import ONE_GPU, one_gpu, until_deferred  # noqa: F401
from tests.support import images
from tests.support.site import first_output, launch, output, run, sh

HOLDER = sh("exec sleep 600", resources=ONE_GPU)
mounts = pytest.mark.needs_root("it mounts a file system")


def on_a_small_disk(site, script, *arguments):
    site.state_dir.mkdir()
    script = f"""
        ac() {{ timeout 60 "$0" -m asynccontainer "$@"; }}
        mount -t tmpfs -o size=24m,mode=700 tmpfs "$1"
        {script}
        ac ps -aq | while read id; do ac rm -f $id; done; ac agent stop
    """
    command = ["unshare", "--mount", "bash", "-c", script, sys.executable, site.state_dir]
    return subprocess.run([*command, *arguments], env=site.env, capture_output=True, text=True)


@pytest.mark.needs_root("it makes a device")
@pytest.mark.usefixtures("one_gpu")
async def test_requests_wait_for_an_absent_link_device_or_profile(site, tmp_path):
    link, device, profile = paths = [tmp_path / name for name in ("link", "device", "p.json")]
    (tmp_path / "real/sub").mkdir(parents=True)
    link.symlink_to("real")
    os.mknod(device, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    profile.write_text('{"defaultAction": "SCMP_ACT_ALLOW"}')
    needs = [{"volumes": [f"{link}/sub:/d"]}, {"devices": [str(device)]}, {"seccomp": str(profile)}]
    async with site.engine() as engine:
        holder = await launch(engine, HOLDER)
        ids = [(await launch(engine, sh("true", resources=ONE_GPU, **each))).id for each in needs]
        for path in paths:
            path.rename(f"{path}.away")
        await engine.stop(holder.id, 0)
        for id in ids:
            await until_deferred(engine, id)
        for path in paths:
            os.rename(f"{path}.away", path)
        assert [(await engine.wait(id)).exit_code for id in ids] == [0, 0, 0]


@pytest.mark.parametrize("number", [errno.EAGAIN, errno.ENOMEM, errno.ESTALE])
def test_a_shortage_at_the_commands_start_is_the_hosts(number):
    failure = _exec_failure("x", OSError(number, os.strerror(number), "/x"))
    exit = {"failure": str(failure), "errno": failure.errno}
    assert isinstance(error_of(exit, parse_spec(sh("true"))), HostError)


async def test_a_program_that_is_cut_short_fails_at_once(site, tmp_path):
    whole = Path("/bin/true").read_bytes()
    (start,), (size, count) = (
        struct.unpack_from("Q", whole, 32),
        struct.unpack_from("2H", whole, 54),
    )
    (tmp_path / "cut").write_bytes(whole[: start + size * count])
    (tmp_path / "cut").chmod(0o755)
    async with site.engine() as engine:
        result = await run(engine, {"command": ["/v/cut"], "volumes": [f"{tmp_path}:/v"]})
    assert result.status.exec_error == "not_executable"


def lose_layers(site):
    for layer in (site.state_dir / "images/layers").iterdir():
        remove_any_tree(layer)


@pytest.mark.usefixtures("one_gpu")
async def test_a_queued_request_whose_layer_has_gone_pulls_it_again(site, tmp_path):
    images.busybox_image(tmp_path / "image")
    spec = sh("echo ran", image=f"oci:{tmp_path}/image", resources=ONE_GPU)
    async with site.engine() as engine:
        holder = await launch(engine, HOLDER)
        ids = [(await launch(engine, spec)).id for _ in range(2)]
        lose_layers(site)
        await engine.stop(holder.id, 0)
        assert [await output(engine, id) for id in ids] == [b"ran\n"] * 2


async def test_a_restart_whose_layer_has_gone_fails(site, tmp_path):
    images.busybox_image(tmp_path / "image")
    spec = sh("echo up; exec sleep 600", image=f"oci:{tmp_path}/image", restart="always")
    async with site.engine() as engine:
        id = (await launch(engine, spec)).id
        await first_output(engine, id)
        for layer in (site.state_dir / "images/layers").iterdir():
            (layer / "root").rename(layer / "moved")
        await engine.kill(id, signal.SIGKILL)
        assert "a layer of its image has gone" in (await engine.wait(id)).message


@mounts
def test_a_log_cannot_fill_the_disk_alone(site):
    spec = site.spec_file(sh("head -c 40000000 /dev/zero"))
    assert on_a_small_disk(site, 'ac launch --rm "$2" | wc -c', spec).stdout == "40000000\n"


@mounts
def test_what_exceeds_the_whole_file_system_fails(site, tmp_path):
    (tmp_path / "big").write_bytes(data := os.urandom(26 << 20))
    images.write_image(tmp_path / "image", images.layer(images.file("big", data)))
    needs = [{"image": f"oci:{tmp_path}/image"}, {"sandbox": "/s", "fetch": [f"{tmp_path}/big"]}]
    specs = [site.spec_file(sh("true", **each)) for each in needs]
    done = on_a_small_disk(site, 'for s in "$2" "$3"; do ac launch $s; echo $?; done', *specs)
    assert done.stdout.split() == ["125", "125"]
    assert done.stderr.count("whole file system has 24 MiB") == 2, done.stderr


@mounts
def test_an_image_that_unpacks_to_more_than_the_disk_is_pulled_once_it_has_grown(site, tmp_path):
    images.busybox_image(tmp_path / "image", images.layer(images.file("big", bytes(26 << 20))))
    script = """
        ac launch -d --name box "$2" > /dev/null
        until ac inspect box | grep -q "waiting for the host\\|terminated"; do :; done
        before=$(stat -c %y "$1/images/layers")
        sleep 2  # Several back-offs.
        [ "$before" = "$(stat -c %y "$1/images/layers")" ] && echo unchanged
        mount -o remount,size=64m "$1"
        ac wait box > /dev/null; ac logs box
    """
    spec = site.spec_file(sh("echo ran", image=f"oci:{tmp_path}/image"))
    done = on_a_small_disk(site, script, spec)
    assert done.stdout.split() == ["unchanged", "ran"], done.stderr


async def test_a_download_that_filled_the_disk_waits_for_more_room(tmp_path, monkeypatch):
    room, attempts, blocks = Room(), [], 1000
    monkeypatch.setattr(
        os, "statvfs", lambda _: os.statvfs_result((0, 4096, 0, 0, blocks, 0, 0, 0, 0, 0))
    )

    async def download(id):
        with pytest.raises(HostError, match="full"):  # noqa: PT012
            async with room.attempt(id, "content", tmp_path):
                attempts.append(id)
                await asyncio.sleep(0)
                raise NoSpaceError("full")

    # Each may have failed through the other, so one more attempt is made alone.
    for _ in range(3):
        await asyncio.gather(download("a"), download("b"))
    assert attempts == ["a", "b", "a"]
    blocks *= 2
    await download("b")
    assert attempts[3:] == ["b"]


@pytest.mark.usefixtures("one_gpu")
def test_forced_removal_of_queued_containers_that_remove_themselves_succeeds(site):
    site.cli("launch", "-d", site.spec_file(HOLDER))
    spec = site.spec_file(HOLDER)
    ids = [site.cli("launch", "-d", "--rm", spec).stdout.strip() for _ in range(4)]
    done = site.cli("rm", "-f", *ids)
    assert (done.returncode, done.stderr) == (0, "")
    assert site.cli("rm", "unknown").returncode


def test_a_users_signal_between_restarts_is_reported_and_ends_nothing(site, tmp_path):
    (source := tmp_path / "data").mkdir()
    spec = sh("echo up; exec sleep 600", name="box", restart="always", volumes=[f"{source}:/d"])
    attached = site.popen("launch", site.spec_file(spec))
    assert attached.stdout.readline() == b"up\n"
    source.rename(tmp_path / "away")  # It keeps the restart waiting.
    site.cli("kill", "box")
    changes = Client(sources.gather(site.settings)).changes("box")
    next(each for each in changes if "waiting for the host" in json.dumps(each))
    attached.send_signal(signal.SIGUSR1)
    assert any(b"cannot forward SIGUSR1" in line for line in attached.stderr)
    (tmp_path / "away").rename(source)
    assert attached.stdout.readline() == b"up\n"
