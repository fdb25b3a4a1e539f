"""Debian's sudo, for a user who needs no password."""

from asynccontainer import Containerizer
from tests.support.images import file, layer


async def test_sudo_gives_root_only_without_no_new_privileges(site, debian_image):
    rule = file("etc/sudoers.d/nobody", "nobody ALL=(ALL) NOPASSWD: ALL\n", mode=0o440)
    spec = {"image": debian_image("sudo", layer(rule), User="nobody"), "command": "sudo id -u"}
    async with Containerizer(**site.settings) as engine:
        refused = await engine.run(spec)
        assert (refused.exit_code, refused.stdout) == (1, b"")
        spec["no_new_privileges"] = False
        assert (await engine.run(spec)).stdout == b"0\n"
        assert (await engine.run(spec | {"tty": True, "init": False})).stdout.strip() == b"0"
        async with engine.open(spec | {"command": ["sudo", "sleep", "600"]}) as box:
            assert (await box.exec("sudo id -u")).stdout == b"0\n"
            late = await box.exec(["sudo", "sleep", "601"], timeout=1)
            assert late.status.reason == "timeout"
            left = await box.exec("cat /proc/[0-9]*/cmdline")
            assert b"sleep\x00601" not in left.stdout
            assert (await box.stop(60)).exit_code == 143
