"""Further groups, and setuid programs."""

import pytest

from asynccontainer import Containerizer
from tests.support.images import busybox_image
from tests.support.site import run, sh

pytestmark = pytest.mark.needs_subordinate_ids


@pytest.mark.parametrize(("is_set", "uid"), [(True, b"65534"), (False, b"0")])
async def test_a_setuid_program_works_only_without_no_new_privileges(site, is_set, uid):
    state = "grep -E '^(NoNewPrivs|Seccomp|CapEff):' /proc/self/status | cut -f2"
    async with Containerizer(**site.settings) as engine:
        spec = {"command": ["sleep", "600"], "user": "nobody", "no_new_privileges": is_set}
        async with engine.open(spec) as box:
            await box.exec("cp /usr/bin/id /id && chmod 4755 /id", user="root")
            result = await box.exec(f"/id -u; {state}")
        of_command = (await engine.run(spec | sh(state))).stdout.split()
    expected = [b"0" * 16, b"%d" % is_set, b"2"]
    assert (result.stdout.split(), of_command) == ([uid, *expected], expected)


async def test_leaving_an_exec_ends_what_has_become_root_in_it(site):
    spec = {"command": ["sleep", "600"], "user": "nobody", "no_new_privileges": False}
    async with Containerizer(**site.settings) as engine, engine.open(spec) as box:
        await box.exec("cp /usr/bin/setpriv /sudo && chmod 4755 /sudo", user="root")
        async with box.spawn(
            "/sudo --reuid 0 setsid sh -c 'echo $$; exec sleep 600'; true"
        ) as late:
            pid = int((await anext(late)).data)
        assert (await box.exec(f"while [ -e /proc/{pid} ]; do :; done", timeout=20)).exit_code == 0


async def test_groups_join_those_of_the_user_in_the_command_and_in_execs(site, tmp_path):
    image = busybox_image(tmp_path / "layout").reference
    spec = sh("id -G; exec sleep 600", image=image, user="app", groups=["nogroup", 777])
    async with Containerizer(**site.settings) as engine, engine.open(spec) as box:
        lines = box.logs(follow=True)
        assert {*(await anext(lines)).data.split()} == {b"1000", b"50", b"777", b"65534"}
        await lines.aclose()
        assert (await box.exec("id -G", user="0:0")).stdout.split() == [b"0", b"777", b"65534"]
    async with site.engine() as engine:
        result = await run(engine, sh("true", image=image, groups=["absent"]))
    assert "has no group 'absent'" in result.status.message
