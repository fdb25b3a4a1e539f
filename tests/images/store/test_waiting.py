"""A pull or a fetch that fails for a passing cause leaves its container waiting."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

from asynccontainer.engine import provisioning
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.images.store.paced import bulky, until_reading, workers
from tests.support.images import busybox_image
from tests.support.site import output, run, sh


async def submit_and_stall(engine, registry, **options):
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    spec = parse_spec(sh("cat big.last", image=image))
    id = (await engine.submit(spec, id=new_id(), **options)).id
    async with aclosing(engine.changes(id)) as changes:
        await until_reading((status.progress async for status in changes), big)
    return id


async def until_waiting(engine, id, cause):
    async with aclosing(engine.changes(id)) as changes:
        async for status in changes:
            assert status.reason is None, status.message
            if cause in (status.message or ""):
                return


async def test_a_registry_that_is_down_at_the_first_contact_fails_the_launch(engine, registry):
    registry.is_down = True
    for image in (registry.publish("v"), "127.0.0.1:1/app"):
        assert (await run(engine, sh("true", image=image))).status.reason == "launch_failed"


@pytest.mark.parametrize("cause", ["killed by signal 9", "status 503"])
async def test_a_broken_pull_is_repeated_with_the_callers_credentials(
    engine, registry, tmp_path, cause
):
    registry.credentials = "Basic YTpi"
    (credentials := tmp_path / "auth.json").write_text(
        f'{{"auths": {{"{registry.address}": {{"auth": "YTpi"}}}}}}'
    )
    id = await submit_and_stall(
        engine, registry, environment={"REGISTRY_AUTH_FILE": str(credentials)}
    )
    waiting = asyncio.create_task(until_waiting(engine, id, cause))
    if "killed" in cause:
        workers()[0].kill()
    else:
        registry.is_down = True
    registry.release()
    await waiting
    registry.is_down = False
    assert await output(engine, id) == b"big.last\n"


async def test_the_next_engine_waits_for_a_registry_that_is_down(site, registry, monkeypatch):
    monkeypatch.setattr(provisioning, "_RETURN_SECONDS", 0)
    async with site.engine() as engine:
        id = await submit_and_stall(engine, registry)
    registry.is_down = True
    registry.release()
    async with site.engine() as engine:
        await until_waiting(engine, id, "status 503")
        registry.is_down = False
        assert await output(engine, id) == b"big.last\n"


@pytest.mark.needs_root("it mounts a file system")
@pytest.mark.parametrize("task", ["pull", "fetch"])
def test_a_full_disk_makes_it_wait_for_room(site, tmp_path, task):
    site.state_dir.mkdir()
    image = busybox_image(tmp_path / "oci", big := bulky("big", 12))
    fetch = [{"uri": str(image.blob_file(big.digest)), "output_file": "a.tar"}]
    fields = {"image": image.reference} if task == "pull" else {"sandbox": "/box", "fetch": fetch}
    script = """
        ac() { "$0" -m asynccontainer "$@"; }
        mount -t tmpfs -o size=48m,mode=700 tmpfs "$1"
        head -c 38M /dev/zero > "$1"/filler
        ac launch --rm "$2" 2> >(grep -m1 -c "No space left"; rm "$1"/filler; cat >&2)
        ac agent stop
    """
    arguments = [sys.executable, site.state_dir, site.spec_file(sh("cat big.last", **fields))]
    command = ["unshare", "--mount", "bash", "-c", script, *arguments]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "big.last"], done.stderr


async def test_a_broken_fetch_is_repeated(engine, registry):
    registry.publish("v", big := bulky("big", 1))
    registry.hold(big)
    fetch = {"uri": f"http://{registry.address}/{big.digest}", "output_file": "a.tar"}
    spec = parse_spec(sh("cat big.last", sandbox="/box", fetch=[fetch]))
    id = (await engine.submit(spec, id=new_id())).id
    await asyncio.to_thread(registry.stalled.wait)
    registry.is_down = True
    registry.release()
    await until_waiting(engine, id, "cut short")
    await until_waiting(engine, id, "status 503")
    registry.is_down = False
    assert await output(engine, id) == b"big.last\n"


async def test_a_fetched_file_in_a_volumes_way_fails_the_launch(site, engine):
    (site.path / "a").touch()
    volumes = [{"source": "a/b", "target": "/b"}]
    spec = sh("true", sandbox="/box", fetch=[str(site.path / "a")], sandbox_volumes=volumes)
    assert (await run(engine, spec)).status.reason == "launch_failed"
