"""Pulling into the store: policy, sharing, cancellation and failure."""

import asyncio
import json
from contextlib import aclosing, closing

import pytest

from asynccontainer.errors import Error
from asynccontainer.images import pull as pulling
from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.images.store.paced import (
    PacedRegistry,
    bulky,
    layer_directories,
    pull,
    stored_files,
    until_reading,
    workers,
)
from tests.support.driver import make_driver
from tests.support.gate import Watched
from tests.support.images import busybox_image, busybox_layer, file, layer
from tests.support.site import launch, output, run, sh


def version(number):
    return layer(file("version", str(number)))


async def read_version(engine, image, **fields):
    result = await run(engine, {"image": image, "command": ["cat", "/version"], **fields})
    return result.stdout.decode() or result.status.message


async def test_the_policy_decides_when_the_registry_is_asked(engine, registry):
    image = registry.publish("v", version(1))
    assert "is not in the store" in await read_version(engine, image, pull="never")
    assert registry.requests == []
    assert await read_version(engine, image) == "1"

    registry.publish("v", version(2))
    registry.requests.clear()
    [stored] = await engine.images()
    assert await read_version(engine, image) == "1"
    assert await read_version(engine, image, pull="never") == "1"
    assert await read_version(engine, f"{registry.address}/app@{stored.digest}") == "1"
    assert registry.requests == []

    assert await read_version(engine, image, pull="always") == "2"
    assert busybox_layer().digest not in registry.requests
    assert [each.names for each in await engine.images()] == [[image], []]


async def test_an_unchanged_manifest_is_not_downloaded_again(site, registry):
    async with site.engine() as engine:
        stored = await pull(engine, image := registry.publish("v", version(1)))
    registry.requests.clear()
    async with site.engine() as engine:
        for name in (image, f"{registry.address}/app@{stored.digest}"):
            assert await read_version(engine, name, pull="always") == "1"
        assert registry.requests == []
        registry.credentials = "Basic YTpi"
        assert "needs credentials" in await read_version(engine, image, pull="always")


@pytest.mark.parametrize("source", ["registry", "layout", "gone"])
async def test_an_image_whose_keys_an_older_release_missed_is_read_again(
    site, registry, tmp_path, source
):
    config = {"cmd": ["echo", "found"], "env": ["A=b"]}
    image = registry.publish("v", **config)
    if source == "layout":
        image = busybox_image(tmp_path / "oci", **config).reference
    async with site.engine() as engine:
        await pull(engine, image)
    [record] = site.state_dir.glob("images/catalog/image-*")
    old = json.loads(record.read_text()) | {"config": {}}
    del old["has_all_keys"]
    record.write_text(json.dumps(old))
    registry.publish("v", cmd=["echo", "the tag has moved"])
    registry.is_down = source == "gone"
    for _ in range(2):
        async with site.engine() as engine:
            if source == "gone":
                assert (await run(engine, sh("echo runs", image=image))).stdout == b"runs\n"
            else:
                assert (await run(engine, {"image": image})).stdout == b"found\n"
        registry.is_down = True


async def test_a_dry_run_of_prune_tells_what_it_would_free(site, registry):
    async with site.engine() as engine:
        old = await pull(engine, registry.publish("a", version(1)))
        await pull(engine, registry.publish("b", version(2)))
        store = engine.engine.images
        limit = store.images(None)[0][0].pulled
        told = await store.prune(True, None, before=limit, dry_run=True)
        assert (told, len(await engine.images())) == (([old.id], 1), 2)
        assert await store.prune(True, None, before=limit) == told


async def test_a_start_from_the_store_needs_no_worker(site, registry, tmp_path, monkeypatch):
    images = [
        registry.publish("v", version(1)),
        busybox_image(tmp_path / "a", version(1)).reference,
    ]
    async with site.engine() as engine:
        for image in images:
            await pull(engine, image)
    monkeypatch.delattr(pulling, "spawn_worker")
    async with site.engine() as engine:
        assert [await read_version(engine, image) for image in images] == ["1", "1"]


async def test_a_local_image_is_read_again_once_it_has_changed(engine, tmp_path):
    image = busybox_image(tmp_path / "oci", version(1)).reference
    assert await read_version(engine, image) == "1"
    busybox_image(tmp_path / "oci", version(2))
    assert await read_version(engine, image, pull="never") == "1"
    assert await read_version(engine, image) == "2"


async def test_progress_tells_stored_layers_from_fetched_ones(engine, registry):
    await pull(engine, registry.publish("base"))
    big = bulky("big")
    *steps, image = [step async for step in engine.pull(registry.publish("v", big))]
    assert [(each.state, each.done) for each in steps[-1]] == [
        ("stored", 0),
        ("done", len(big.blob)),
    ]
    assert image.size > 6 << 20
    assert image == (await engine.images())[0]


async def test_the_image_is_there_before_the_container_takes_a_gpu(site, registry):
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    async with site.engine(
        nvidia_driver_root=make_driver(site.path / "gpu", gpus=1).root
    ) as engine:
        spec = parse_spec(sh("cat big.last", image=image, resources={"gpus": 1}))
        id = (await engine.submit(spec, id=new_id())).id
        async with aclosing(engine.changes(id)) as changes:
            await until_reading((status.progress async for status in changes), big)
        assert (await run(engine, sh("true", resources={"gpus": 1}))).exit_code == 0
        assert (await engine.status(id)).state == "provisioning"
        registry.release()
        assert await output(engine, id) == b"big.last\n"
        assert (await engine.status(id)).progress == []


async def test_cancelling_the_first_of_two_pulls_leaves_the_other_its_work(engine, registry):
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    first, second = engine.pull(image), engine.pull(image)
    await until_reading(first, big)
    await until_reading(second, big)
    await first.aclose()
    registry.release()
    assert [step async for step in second][-1].names == [image]
    assert (registry.requests.count("v"), registry.requests.count(big.digest)) == (1, 1)


@pytest.mark.parametrize("cancel", [False, True])
async def test_pulls_of_two_images_share_a_layer(site, engine, registry, cancel):
    registry.hold(big := bulky("big"))
    first = engine.pull(registry.publish("a", big, version(1)))
    second = engine.pull(image := registry.publish("b", big, version(2)))
    await until_reading(first, big)
    await until_reading(second, big)
    if cancel:
        await first.aclose()
    registry.release()
    assert [step async for step in second][-1].names == [image]
    assert len([step async for step in first][-1:]) == (not cancel)
    assert registry.requests.count(busybox_layer().digest) == 1
    assert cancel or registry.requests.count(big.digest) == 1
    assert (await run(engine, sh("cat big.last version", image=image))).stdout == b"big.last\n2"
    assert (await engine.prune()).freed == 0
    assert len(layer_directories(site)) == (3 if cancel else 4)


async def test_stopping_the_only_waiter_ends_the_pull(site, engine, registry):
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    id = (await engine.submit(parse_spec(sh("true", image=image)), id=new_id())).id
    async with aclosing(engine.changes(id)) as changes:
        await until_reading((status.progress async for status in changes), big)
    worker = Watched(workers()[0].pid)
    assert (await engine.stop(id)).reason == "stopped"
    await asyncio.to_thread(worker.wait)
    registry.release()
    assert (await launch(engine, sh("true", image=image))).reason != "launch_failed"


@pytest.mark.parametrize(
    ("fault", "message"),
    [("damage", "wrong digest"), ("kill", "killed by signal 9"), ("size", "limit")],
)
async def test_a_failed_pull_leaves_the_store_as_it_was(
    site, engine, registry, monkeypatch, fault, message
):
    await pull(engine, image := registry.publish("v", version(1)))
    before = stored_files(site), await engine.images()
    big = bulky("big")
    registry.publish("v", version(2), big)
    if fault == "damage":
        registry.blob_file(big.digest).write_bytes(big.blob.replace(b"big.last\n", b"bad.last\n"))
    if fault == "size":
        registry.publish("v", version(2), layer(file("bomb", b"x" * (64 << 20))))
        monkeypatch.setattr(pulling, "MAX_IMAGE_SIZE", 16 << 20)
    registry.hold(big)
    steps = engine.pull(image)
    if fault != "size":
        await until_reading(steps, big)
    if fault == "kill":
        workers()[0].kill()
    registry.release()
    with pytest.raises(Error, match=message):
        [step async for step in steps]
    assert (stored_files(site), await engine.images()) == before
    assert workers() == []
    assert await read_version(engine, image) == "1"


async def test_an_image_that_declares_too_much_is_refused_unread(engine, registry, monkeypatch):
    monkeypatch.setattr(pulling, "MAX_IMAGE_SIZE", 4 << 20)
    with pytest.raises(Error, match="over the limit"):
        await pull(engine, registry.publish("v", big := bulky("big")))
    assert big.digest not in registry.requests


async def test_anothers_refused_credentials_do_not_fail_ours(engine, registry, tmp_path):
    registry.credentials = "Basic YTpi"
    (tmp_path / "config.json").write_text(
        f'{{"auths": {{"{registry.address}": {{"auth": "YTpi"}}}}}}'
    )
    image = registry.publish("v")
    refused, pulled = await asyncio.gather(
        pull(engine, image),
        pull(engine, image, environment={"DOCKER_CONFIG": str(tmp_path), "ODD": "\udcff"}),
        return_exceptions=True,
    )
    assert isinstance(refused, Error)
    assert pulled.names == [image]


async def test_the_settings_name_a_mirror(site, registry):
    registry.publish("v", version(1))
    mirrors = {"127.0.0.1:1": f"http://{registry.address}"}
    async with site.engine(registry_mirrors=mirrors) as engine:
        assert await read_version(engine, "127.0.0.1:1/app:v") == "1"


async def test_a_callers_registry_settings_apply_to_its_pull_alone(engine, registry):
    registry.publish("v", big := bulky("big"))
    registry.hold(big)
    image = "127.0.0.1:1/app:v"
    own = {"ASYNCCONTAINER_REGISTRY_MIRRORS": f"127.0.0.1:1=http://{registry.address}"}
    mirrored = engine.pull(image, environment=own)
    await until_reading(mirrored, big)
    with pytest.raises(Error, match="cannot reach"):
        await pull(engine, image)
    registry.release()
    assert [step async for step in mirrored][-1].names == [image]
    with pytest.raises(Error, match=r"--insecure-registries: .*HOST"):
        await pull(engine, image, environment={"ASYNCCONTAINER_INSECURE_REGISTRIES": "a b"})


@pytest.mark.parametrize("fault", ["content", "header", "short", "config"])
async def test_a_mirrors_damaged_blob_is_fetched_anew(site, registry, tmp_path, fault):
    big = bulky("big", 2)
    with closing(PacedRegistry(tmp_path / "mirror")) as mirror:
        image = registry.publish("v", big)
        mirror.publish("v", big)
        if fault == "config":
            blobs = mirror.layout.glob("blobs/*/*")
            [path] = [each for each in blobs if b'"diff_ids"' in each.read_bytes()]
            path.write_bytes(path.read_bytes().swapcase())
        else:
            path = mirror.blob_file(big.digest)
            damaged = {
                "content": bulky("bad", 2).blob,
                "header": b"x" * 512 + big.blob[512:],
                "short": big.blob[: 1 << 20],
            }
            path.write_bytes(damaged[fault])
        mirrors = {registry.address: f"http://{mirror.address}"}
        async with site.engine(registry_mirrors=mirrors) as engine:
            result = await run(engine, sh("echo b??.*", image=image))
    assert result.stdout == b"big.first big.last\n", result.status.message
    assert registry.requests == [f"sha256:{path.name}"]


async def test_only_four_images_are_pulled_at_once_and_the_others_say_so(engine, registry):
    await pull(engine, registry.publish("base"))
    registry.hold(big := bulky("big"))
    images = [registry.publish(f"v{number}", big) for number in range(6)]
    running = [engine.pull(image) for image in images[:4]]
    for steps in running:
        await until_reading(steps, big)
    fifth, sixth = (asyncio.create_task(pull(engine, image)) for image in images[4:])
    # A start from the store needs no turn, and gives the two time to take one if they could.
    assert (await run(engine, sh("true", image=f"{registry.address}/app:base"))).exit_code == 0
    assert len(workers()) == 4
    async with aclosing(engine.pull(images[5])) as steps:
        assert await anext(steps) == []
    id = (await engine.submit(parse_spec(sh("true", image=images[5])), id=new_id())).id
    async with aclosing(engine.changes(id)) as changes:
        said = await anext(status.message async for status in changes if status.message)
    assert said.startswith(f"waiting to pull {images[5]}")
    fifth.cancel()
    registry.release()
    assert (await sixth).names == images[:4] + images[5:]
    for steps in running:
        await steps.aclose()
    assert (await engine.wait(id)).message is None
    assert "v4" not in registry.requests
