"""Containers that are created, stopped and started again."""

import asyncio
import json
import os
from contextlib import aclosing, closing

import pytest

from asynccontainer import Containerizer, Error, LaunchError
from asynccontainer.client.blocking import Client
from asynccontainer.protocol.frames import new_id
from asynccontainer.settings import sources
from asynccontainer.spec import parse_spec
from tests.engine.queueing.jobs import SLEEP, job
from tests.gpu.loading import library
from tests.support.agents import kill_agent
from tests.support.driver import VERSION, make_driver
from tests.support.images import busybox_image
from tests.support.needs import IS_ROOT
from tests.support.relay import held_image, start_stranger
from tests.support.site import launch, output, sh

COUNT = "n=$(($(cat /count 2>/dev/null) + 1)); echo $n > /count; "
NEW_VERSION = "575.51.03"


async def start(engine, ref):
    await engine.start(ref, id=new_id())
    return await engine.launched(ref)


async def until_printed(container, text):
    printed = b""
    async with aclosing(container.logs(follow=True)) as chunks:
        while text not in printed:
            printed += (await anext(chunks)).data


async def test_a_stopped_container_waits_for_other_gpus_and_keeps_its_files_and_log(engine):
    first = await launch(engine, job(1, COUNT + "echo $n $NVIDIA_VISIBLE_DEVICES", name="dev"))
    await engine.wait("dev")
    holders = [await launch(engine, job(1)) for _ in range(2)]
    request = new_id()
    await engine.start("dev", id=request)
    assert (await engine.launched("dev")).state == "queued"

    (other,) = (each for each in holders if each.gpus != first.gpus)
    await engine.stop(other.id, 0)
    end = await engine.wait("dev")
    assert (end.id, end.exit_code, end.gpus) == (first.id, 0, other.gpus)
    assert (await engine.start("dev", id=request)).state == "terminated"
    assert await output(engine, "dev") == f"1 {first.gpus[0]}\n2 {other.gpus[0]}\n".encode()


@pytest.mark.skipif(not IS_ROOT, reason="needs root: ldconfig reads all of the host's libraries")
@pytest.mark.parametrize("cap", [{}, {"disk": "16M"}])
async def test_a_start_sees_the_new_driver_and_the_libraries_that_were_installed(
    site, tmp_path, cap
):
    driver = make_driver(site.path / "driver")
    (tmp_path / "package").mkdir()
    library(tmp_path / "package", "libinstalled.so.1")
    script = """
        if [ ! -e /opt2 ]; then
            cp -r /package /opt2; echo /opt2 >> /etc/ld.so.conf; /sbin/ldconfig -X; exit
        fi
        /sbin/ldconfig -p; ls /usr/local/nvidia/lib64; cat /etc/ld.so.conf
    """
    spec = job(1, script, name="dev", volumes=[f"{tmp_path}/package:/package:ro"])
    spec["resources"] |= cap
    async with site.engine(nvidia_driver_root=str(driver.root)) as engine:
        await launch(engine, spec)
        assert (await engine.wait("dev")).exit_code == 0
    for old in driver.root.rglob(f"*.{VERSION}"):
        old.unlink()
    make_driver(driver.root, version=NEW_VERSION)
    async with site.engine(nvidia_driver_root=str(driver.root)) as engine:
        await start(engine, "dev")
        seen = (await output(engine, "dev")).decode()
    assert f"libcuda.so.{NEW_VERSION}" in seen
    assert VERSION not in seen
    assert "=> /opt2/libinstalled.so.1" in seen
    lines = seen.splitlines()
    assert (lines.count("/opt2"), lines.count("/usr/local/nvidia/lib64")) == (1, 1)


async def test_a_created_container_takes_files_and_is_waited_for(site, tmp_path):
    (tmp_path / "data").mkdir()
    spec = sh("cat /note /data/note", volumes=[f"{tmp_path}/data:/data"])
    async with Containerizer(**site.settings) as engine:
        container = await engine.create(spec)
        assert await engine.list() == []
        assert [each.state for each in await engine.list(all=True)] == ["created"]
        waiting = asyncio.create_task(container.wait())
        reading = asyncio.create_task(until_printed(container, b"layer volume"))
        await container.write_file("/note", "layer ")
        await container.write_file("/data/note", "volume")
        assert (tmp_path / "data/note").read_text() == "volume"
        assert not waiting.done()

        await container.start()
        assert (await waiting).exit_code == 0
        await reading
        assert (await container.rename("kept")).name == "kept"
        assert (await engine.get("kept")).id == container.id
        with pytest.raises(LaunchError, match="/missing"):
            await (await engine.create({"command": ["/missing"]})).start()


async def test_a_start_ends_an_open_transfer_before_it_mounts_the_files(engine):
    spec = parse_spec(sh(SLEEP))
    created = await engine.launched((await engine.submit(spec, id=new_id(), start=False)).id)
    with await engine.files(created.id) as transfer:
        assert (await start(engine, created.id)).state == "running"
        transfer.setblocking(False)
        assert transfer.recv(1) == b""


async def test_a_removal_during_a_start_leaves_nothing(engine):
    for turns in range(0, 40, 4):
        id = (await engine.submit(parse_spec(sh(SLEEP)), id=new_id(), start=False)).id
        await engine.launched(id)
        starting = asyncio.create_task(engine.start(id, id=new_id()))
        for _ in range(turns):
            await asyncio.sleep(0)
        await engine.remove(id, force=True)
        (result,) = await asyncio.gather(starting, return_exceptions=True)
        assert isinstance(result, Error) or result.id == id
        assert await engine.containers(all=True) == []


async def test_a_container_cannot_redirect_its_volume_for_its_next_start(engine, tmp_path):
    for name in ("outer/inner", "secret"):
        (tmp_path / name).mkdir(parents=True)
    script = f"mv /outer/inner /outer/moved; ln -s {tmp_path}/secret /outer/inner"
    volumes = [f"{tmp_path}/outer:/outer", f"{tmp_path}/outer/inner:/inner"]
    first = await launch(engine, sh(script, volumes=volumes))
    assert (await engine.wait(first.id)).exit_code == 0
    refused = await start(engine, first.id)
    assert refused.reason == "launch_failed"
    assert "has become a link" in refused.message


async def test_a_temporary_container_restarts_with_its_files(site):
    async with Containerizer(**site.settings) as engine:
        async with engine.open(sh(COUNT + f"echo up$n; {SLEEP}")) as box:
            await until_printed(box, b"up1\n")
            before = await box.status()
            after = await box.restart(0)
            assert (after.state, after.restarts) == ("running", 0)
            assert after.pid != before.pid
            await until_printed(box, b"up1\nup2\n")
            await box.stop(0)
            await box.start()
            await until_printed(box, b"up3\n")
        assert await engine.list(all=True) == []


@pytest.mark.parametrize("was_signalled", [False, True])
def test_a_restart_happens_once_though_the_agent_is_killed(rig, gate, was_signalled):
    script = COUNT + f"trap 'mark term; hold saving; exit' TERM; mark $n; hold up$n; {SLEEP}"
    rig.start()
    first = rig.launch(gate.spec(script, "up1", "up2", "saving", "ready", stop_grace=600), gpus=1)
    gate.open("up1")
    request = new_id()
    if was_signalled:
        client = rig.site.popen("restart", first["id"])
        with open(gate.path / "saving", "w") as saving:  # It opens once the trap has begun.
            client.kill()
            rig.kill()
            rig.start()
            saving.write("\n")
    else:
        rig.kill()
        rig.edit_record(first, lambda it: it.update(start_id=request, restart_grace=600))
        rig.start()
        gate.open("saving")
    gate.open("up2")
    if not was_signalled:
        second = rig.client.call("restart", ref=first["id"], id=request)
        assert second["state"] == "running"
    assert gate.marks == ["1", "term", "2"]
    assert rig.holders() == [first["id"]]


def test_a_container_that_a_reboot_ended_starts_with_its_files_name_and_log(rig, gate):
    rig.start()
    spec = gate.spec(COUNT + "echo $n; [ $n = 2 ] || { hold up; sleep 600; }", "up", name="dev")
    first = rig.launch(spec, gpus=1)
    gate.open("up")
    next(rig.client.logs("dev", follow=True))
    supervisor = rig.supervisor(first)
    rig.kill()
    os.kill(supervisor.pid, 9)
    supervisor.wait()

    def reboot(record):
        for process in ("supervisor", "init"):
            record["attempt"][process][0] = "an earlier boot"

    rig.edit_record(first, reboot)
    rig.start()
    assert "the host restarted" in rig.wait(first)["message"]
    started = rig.site.cli("start", "-a", "dev")
    assert (started.returncode, started.stdout, started.stderr) == (0, "2\n", "")
    assert rig.output(first) == b"1\n2\n"


def test_the_commands_take_a_container_through_its_life(site):
    def cli(*arguments, code=0, **options):
        done = site.cli(*arguments, **options)
        assert done.returncode == code, done.stderr
        return done

    spec = site.spec_file(sh(COUNT + "read word; echo $n $word; exit 3", name="dev", stdin=True))
    old = cli("launch", "--no-start", spec).stdout.strip()
    kill_agent(site)
    assert cli("ps", "-q", "-f", "state=created").stdout == f"{old}\n"
    assert cli("start", "-i", "dev", input="one\n", code=3).stdout == "1 one\n"
    assert cli("start", "-ai", "dev", input="two\n", code=3).stdout == "2 two\n"

    new = cli("launch", "-d", spec)
    assert f"'asynccontainer rm {old}'" in new.stderr
    assert f"'asynccontainer start {old}'" in new.stderr
    assert "is taken" in cli("start", old, code=125).stderr
    cli("rename", old, "older")
    cli("start", "older")
    cli("restart", "-t", "0", "older")
    processes = json.loads(cli("top", "--json", "older").stdout)
    assert processes[0]["pid"] == json.loads(cli("inspect", "older").stdout)["pid"]
    assert "/bin/sh -c" in cli("top", "older").stdout

    cli("launch", "--no-start", "--rm", "--name", "once", site.spec_file(sh("echo only")))
    assert cli("start", "-a", "once").stdout == "only\n"


def test_attach_waits_for_a_container_that_create_has_made_from_an_image(site):
    image = busybox_image(site.path / "layout").reference
    script = "test -t 1 && echo on a terminal; exit 4"
    created = site.cli("create", "-t", "--network=none", image, "sh", "-c", script)
    assert created.returncode == 0, created.stderr
    id = created.stdout.strip()
    with closing(Client(sources.gather(site.settings)).attach(id, tail=0)) as attached:
        assert next(attached)[1]["state"] == "created"
        started = site.cli("start", "-a", id)
        assert (started.returncode, started.stdout) == (4, "on a terminal\n")
        printed = b"".join(data for kind, data in attached if kind == "stdout")
    assert printed == b"on a terminal\r\n"


def test_the_next_agent_resumes_a_starts_pull_with_the_callers_credentials(site, monkeypatch):
    with held_image(site.path, monkeypatch) as relay:
        agent = start_stranger(site)
        creating = site.popen("create", "--name=dev", "--network=none", relay.name)
        assert relay.held.acquire(timeout=60)
        assert site.cli("stop", "dev").returncode == 0
        assert creating.wait() == 125
        client = site.popen("start", "-a", "dev", text=True)
        assert relay.held.acquire(timeout=60)
        kill_agent(site, agent)
        start_stranger(site)
        relay.open.set()
        stdout, stderr = client.communicate()
    assert (client.returncode, stdout) == (0, "ran\n"), stderr
