"""Files that programs have learnt to expect under Docker."""

import io

import pytest

from asynccontainer import Containerizer
from tests.images.commit.scenario import entries, read_archive
from tests.support.images import busybox_image, file, layer
from tests.support.site import run, sh


@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_pid_1_shows_the_commands_environment_to_its_user(engine, user):
    script = """
        cmp /proc/1/environ /proc/$$/environ && stat -c '%a %U' /proc/1/environ
        chmod 444 /proc/1/environ || ls /proc/1/fd
    """
    result = await run(engine, sh(script, user=user, env={"LONG": "é\n" * 9000}))
    assert result.stdout.decode().split() == ["400", user, "1", "2"]


async def test_the_commands_terminal_is_the_console(engine):
    assert (await run(engine, sh("echo hi >>/dev/console", tty=True))).stdout == b"hi\r\n"


@pytest.mark.parametrize(
    ("own", "script", "committed"),
    [
        ([], "test -f /.dockerenv; grep -q ' /proc ' /etc/mtab", set()),
        ([], "ln -sf /proc/self/mounts /etc/mtab", {"etc", "etc/mtab"}),
        (
            [file("etc/mtab", "its own")],
            "grep -q 'its own' /etc/mtab; ln -sf /proc/mounts /etc/mtab",
            {"etc", "etc/mtab"},
        ),
    ],
)
async def test_an_image_gets_dockers_files_and_a_commit_holds_only_the_containers_changes(
    site, own, script, committed
):
    image = busybox_image(site.path / "layout", layer(file("note"), *own))
    async with Containerizer(**site.settings) as engine:
        box = await engine.launch(sh(f"set -e; {script}; touch /note", image=image.reference))
        assert (await box.wait()).exit_code == 0
        await box.commit("mine")
        await engine.save("mine", archive := io.BytesIO())
    _, tars = read_archive(archive.getvalue())
    assert set(entries(tars[-1])) == {"note", *committed}
