"""Giving space back, and never that of a layer in use."""

import pytest

from asynccontainer.errors import Error, NotFoundError
from asynccontainer.images import layer_store
from tests.images.store.paced import bulky, layer_directories, pull, stored_files, until_reading
from tests.support.images import busybox_image, file, layer
from tests.support.site import launch, output, run, sh


async def test_rmi_frees_only_what_no_other_image_has(site, engine, registry):
    base = await pull(engine, registry.publish("base"))
    more = await pull(engine, registry.publish("more", bulky("big")))
    assert len(layer_directories(site)) == 2
    assert await engine.remove_image(more.names[0]) == more.size - base.size
    assert (await run(engine, sh("true", image=base.names[0], pull="never"))).exit_code == 0
    assert await engine.remove_image(base.id.removeprefix("sha256:")[:8]) == base.size
    assert stored_files(site) == []
    for ref in (base.id, base.names[0], "", "sha256:", "../x"):
        with pytest.raises(NotFoundError, match="no image has"):
            await engine.remove_image(ref)


async def test_rmi_takes_one_of_two_names_but_not_an_image_in_use(engine, registry):
    first, second = registry.publish("a"), registry.publish("latest")
    await pull(engine, first)
    await engine.wait((await launch(engine, sh("true", image=second, name="user"))).id)
    assert await engine.remove_image(f"{registry.address}/app") == 0
    [image] = await engine.images()
    assert image.names == [first]
    for ref in (first, image.id):
        with pytest.raises(Error, match="used by the container user"):
            await engine.remove_image(ref)
    await engine.remove("user")
    assert await engine.remove_image(first) == image.size


async def test_prune_takes_unnamed_images_and_with_all_the_rest(site, engine, registry):
    old = await pull(engine, registry.publish("v", bulky("big")))
    new = await pull(engine, registry.publish("v"))
    pruned = await engine.prune()
    assert (pruned.images, pruned.freed) == ([old.id], old.size - new.size)
    ended = await engine.wait((await launch(engine, sh("true", image=new.names[0]))).id)
    pruned = await engine.prune(all_images=True)
    assert (pruned.containers, pruned.images, pruned.freed) == ([ended.id], [new.id], new.size)
    assert stored_files(site) == []


async def test_prune_spares_the_layers_of_a_pull(engine, registry):
    await pull(engine, registry.publish("base"))
    image = registry.publish("v", big := bulky("big"))
    registry.hold(big)
    await until_reading(steps := engine.pull(image), big)
    assert (await engine.prune(all_images=True)).freed == 0
    registry.release()
    assert [step async for step in steps][-1].names == [image]
    assert (await run(engine, sh("cat big.first", image=image))).stdout == b"big.first\n"


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.needs_cgroup("cpu")
async def test_adopted_and_queued_containers_keep_their_layers(site, registry, gate, damaged):
    site.settings["resources"] = "cpus:1"
    ids = []
    async with site.engine() as engine:
        for word, script in (("running", "hold go; cat word"), ("queued", "cat word")):
            image = registry.publish("v", layer(file("word", word)))
            fields = {"image": image, "pull": "always", "resources": {"cpus": 1}}
            status = await launch(engine, gate.spec(script, *["go"] * (not ids), **fields))
            assert status.state == word
            ids.append(status.id)
        await pull(engine, registry.publish("v", layer(file("word", "newer"))))
    if damaged:
        for path in (*site.state_dir.glob("images/catalog/*"), *site.state_dir.glob("**/seal")):
            path.write_text("{")
    registry.requests.clear()
    async with site.engine() as engine:
        await engine.prune(all_images=True)
        assert len(layer_directories(site)) == 3
        gate.open("go")
        assert [await output(engine, id) for id in ids] == [b"running", b"queued"]
        assert registry.requests == []
        await engine.prune(all_images=True)
        assert stored_files(site) == []


async def test_a_stored_image_outlives_its_source(engine, tmp_path):
    image = busybox_image(tmp_path / "oci").reference
    await pull(engine, image)
    (tmp_path / "oci").rename(tmp_path / "elsewhere")
    assert (await run(engine, sh("echo hi", image=image, pull="never"))).stdout == b"hi\n"
    with pytest.raises(Error, match=r"image: .* does not exist"):
        await run(engine, sh("true", image=image))


async def test_images_of_another_id_map_stay_until_all_are_pruned(site, registry, monkeypatch):
    async with site.engine() as engine:
        image = await pull(engine, registry.publish("v"))
    with monkeypatch.context() as other_group:
        other_group.setattr(layer_store, "id_map_key", lambda: "other")
        async with site.engine() as engine:
            assert await engine.images() == []
            assert (await engine.prune()).freed == 0
    async with site.engine() as engine:
        assert await engine.images() == [image]
    monkeypatch.setattr(layer_store, "id_map_key", lambda: "other")
    async with site.engine() as engine:
        assert (await engine.prune(all_images=True)).freed == image.size
    async with site.engine():
        assert stored_files(site) == []
