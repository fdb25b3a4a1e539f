"""Commands, links and paths that reach for the host. They get a kernel of their own."""

import pytest

from asynccontainer import Containerizer, Error, connect
from tests.support.images import busybox_image, layer, symlink
from tests.support.site import run, sh
from tests.vm.inside import only_in_guest

pytestmark = only_in_guest


async def test_the_kernels_files_give_nothing_and_take_nothing(engine):
    script = """
        for f in /proc/kcore /proc/keys /proc/timer_list; do cat $f; done 2> /dev/null
        ls /sys/firmware
        for f in /proc/sys/kernel/hostname /sys/class/net/lo/mtu; do
            (echo 1500 > $f) 2>&1 | grep -c Read-only
        done
    """
    result = await run(engine, sh(script))
    assert (result.exit_code, result.stdout.split()) == (0, [b"1", b"1"])


async def test_init_gives_a_tracer_nothing_of_the_host(engine):
    script = """
        for fd in /proc/1/task/1/fd/*; do readlink $fd | cut -d: -f1; done
        tr -d '\\0' < /proc/1/task/1/environ
        for file in /proc/1/exe /proc/1/map_files/*; do
            test -w $file && echo writable $(readlink $file)
        done; true
    """
    added = ["SYS_PTRACE", "CHECKPOINT_RESTORE"]
    result = await run(engine, sh(script, capabilities={"add": added}))
    seen = set(result.stdout.decode().splitlines())
    assert seen <= {"socket", "pipe", "/dev/null", "/proc/1/fd/1", "/proc/1/fd/2"}
    assert b"socket" in result.stdout


@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_the_way_to_the_log_leaves_init_closed(engine, user):
    script = """
        ls /proc/1/fd
        for name in exe maps mem task/1/environ; do true </proc/1/$name && echo $name; done
        for name in root cwd task/1/fd/3; do readlink /proc/1/$name; done
        echo end >/proc/1/fd/1
    """
    result = await run(engine, sh(script, user=user))
    assert result.stdout.split() == [b"1", b"2", b"end"]


@pytest.mark.parametrize("place", ["/", "/proc", "/proc/sys/kernel", "/dev", "/sys"])
async def test_a_volume_is_not_led_over_the_kernels_directories(engine, tmp_path, place):
    image = busybox_image(tmp_path / "layout", layer(symlink("work", place)))
    (volume := tmp_path / "volume").mkdir()
    result = await run(engine, sh("true", image=image.reference, volumes=[f"{volume}:/work"]))
    assert result.status.reason == "launch_failed"
    assert "cannot mount at /work" in result.status.message


@pytest.mark.parametrize("place", ["/proc/self/root", "/proc/1/cwd", "/proc/self/fd/4"])
async def test_the_working_directory_is_no_way_out(engine, tmp_path, place):
    image = busybox_image(tmp_path / "layout", layer(symlink("srv", place)), WorkingDir="/srv")
    result = await run(engine, sh("true", image=image.reference))
    assert result.status.reason == "launch_failed"
    assert "working directory /srv" in result.status.message


@pytest.mark.parametrize("way", [Containerizer, connect])
async def test_the_kernels_files_are_neither_read_nor_written_for_a_caller(site, way):
    (secret := site.path / "secret").write_text("host")
    async with way(**site.settings) as engine:
        box = await engine.launch(sh("exec sleep 600"))
        for path in ("/proc/1/task/1/environ", "/proc/kmsg", f"/proc/1/root{secret}"):
            with pytest.raises(Error, match="cannot read"):
                await box.read_file(path)
            with pytest.raises(Error, match="cannot write"):
                await box.write_file(path, b"x")
    assert secret.read_text() == "host"
