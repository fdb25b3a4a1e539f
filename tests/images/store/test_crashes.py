"""The store under kills, damage and a full disk."""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import aclosing

import pytest

from asynccontainer.engine import provisioning
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.images.store.paced import bulky, layer_directories, pull, until_reading, workers
from tests.support.agents import kill_agent
from tests.support.gate import Watched
from tests.support.images import busybox_image, busybox_layer, file, layer
from tests.support.site import output, run, sh


async def test_a_killed_pull_spoils_nothing(site, registry):
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    agent = site.start_agent()
    client = site.popen("pull", image)
    for line in client.stderr:
        if busybox_layer().digest[7:19].encode() in line:
            break
    assert len(layer_directories(site)) == 2
    worker = Watched(workers(agent.pid)[0].pid)
    for process in (agent, client):
        process.send_signal(signal.SIGSTOP)  # Neither may see the other die, and tidy up.
    for process in (agent, client):
        process.kill()
        process.wait()
    worker.wait()
    registry.release()
    registry.requests.clear()

    async with site.engine() as engine:
        assert await engine.images() == []
        spec = sh("cat big.first big.last; wc -c < big", image=image)
        results = await asyncio.gather(*(run(engine, spec) for _ in range(8)))
        assert {each.stdout for each in results} == {b"big.first\nbig.last\n%d\n" % (6 << 20)}
        assert registry.requests.count(big.digest) == registry.requests.count("v") == 1
        assert busybox_layer().digest not in registry.requests
        assert len(layer_directories(site)) == 2


def test_kills_at_random_moments_leave_only_whole_layers(site, tmp_path):
    layers = [layer(*(file(f"{n}/{m}", f"{m}\n") for m in range(200))) for n in range(6)]
    image = busybox_image(tmp_path / "oci", *layers).reference
    site.start_agent()
    began = time.monotonic()
    assert site.cli("pull", image).returncode == 0
    span = time.monotonic() - began
    assert site.cli("agent", "stop").returncode == 0
    moments = random.Random(3)
    for interrupted in ("pull", "pull", "rmi", "pull"):
        agent = site.start_agent()
        assert site.cli("prune", "--all").returncode == 0
        assert layer_directories(site) == []
        if interrupted == "rmi":
            assert site.cli("pull", image).returncode == 0
        client = site.popen(interrupted, image)
        time.sleep(span * moments.uniform(0.1, 1 if interrupted == "pull" else 0.4))
        client.kill()
        kill_agent(site, agent)
        checked = site.cli("launch", "--rm", site.spec_file(sh("cat [0-5]/* | wc -l", image=image)))
        assert checked.stdout == "1200\n", checked.stderr
        assert site.cli("agent", "stop").returncode == 0


@pytest.mark.parametrize("secret_in", ["file", "variable", "variable, sent again"])
async def test_the_next_engine_finds_the_callers_credentials_and_stores_no_secret(
    site, registry, tmp_path, monkeypatch, caplog, secret_in
):
    caller_returns = secret_in == "variable, sent again"
    monkeypatch.setattr(provisioning, "_RETURN_SECONDS", 60 if caller_returns else 0)
    registry.credentials = "Basic c2VjcmV0Omh1bnRlcjI="
    auths = {registry.address: {"auth": registry.credentials.split()[1]}}
    config = {"auths": auths} if secret_in == "file" else {"credsStore": "cloud"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    helper = tmp_path / "docker-credential-cloud"
    helper.write_text(
        """#!/bin/sh\nprintf '{"Username": "secret", "Secret": "%s"}' $AWS_SECRET_ACCESS_KEY"""
    )
    helper.chmod(0o755)
    environment = {
        "DOCKER_CONFIG": str(tmp_path),
        "PATH": str(tmp_path),
        "AWS_SECRET_ACCESS_KEY": "hunter2",
        "HTTPS_PROXY": "http://me:hunter2@127.0.0.1:1",
    }
    spec = parse_spec(sh("cat big.last", image=registry.publish("v", big := bulky("big"))))
    registry.hold(big)
    async with site.engine() as engine:
        id = (await engine.submit(spec, id=new_id(), environment=environment)).id
        async with aclosing(engine.changes(id)) as changes:
            await until_reading((status.progress async for status in changes), big)
        [worker] = workers()
        assert "hunter2" not in str([worker.cmdline(), worker.environ()])
    assert workers() == []
    registry.release()

    async with site.engine() as engine:
        if caller_returns:
            await engine.submit(spec, id=id, environment=environment)
        if secret_in != "variable":
            assert await output(engine, id) == b"big.last\n"
            assert registry.requests.count(busybox_layer().digest) == 1
        else:
            assert "The agent restarted during the pull" in (await engine.wait(id)).message
    search = ["grep", "-rlE", "-D", "skip", "hunter2|c2VjcmV0Omh1", site.state_dir]
    search.append("--exclude-dir=work")  # The overlay's own, which only root may enter.
    assert (await asyncio.to_thread(subprocess.run, search)).returncode == 1
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("victim", ["catalog/name-*", "catalog/image-*", "layers/*/seal", "."])
async def test_a_damaged_store_is_fixed_by_the_next_pull(site, registry, victim):
    async with site.engine() as engine:
        await pull(engine, image := registry.publish("v"))
    if victim == ".":
        shutil.rmtree(site.state_dir / "images")
    else:
        next(site.state_dir.glob(f"images/{victim}")).write_bytes(b"\xff")
    async with site.engine() as engine:
        assert (await run(engine, sh("echo works", image=image))).stdout == b"works\n"
        await engine.prune()
        assert len(layer_directories(site)) == 1


@pytest.mark.needs_root("it mounts a file system")
def test_a_full_disk_fails_the_pull_and_can_be_fixed(site, tmp_path):
    site.state_dir.mkdir()
    small = busybox_image(tmp_path / "oci", tag="small", Cmd=["echo", "works"]).reference
    large = busybox_image(tmp_path / "oci", bulky("big", 15), tag="large").reference
    script = """
        ac() { "$0" -m asynccontainer "$@"; }
        mount -t tmpfs -o size=16m,mode=700 tmpfs "$1"
        ac pull "$2" >&2
        before=$(find "$1"/images | sort)
        ac pull "$3" 2>&1 | grep -c "No space left"
        [ "$before" = "$(find "$1"/images | sort)" ] && echo unchanged
        ac launch --rm "$4"
        cat /dev/zero > "$1"/filler
        ac rmi "$2" >&2; echo $?
        find "$1"/images -mindepth 2 | wc -l
        rm "$1"/filler
        ac launch --rm "$4"
        ac agent stop
    """
    arguments = [sys.executable, site.state_dir, small, large, site.spec_file({"image": small})]
    command = ["unshare", "--mount", "bash", "-c", script, *arguments]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "unchanged", "works", "0", "0", "works"], done.stderr
