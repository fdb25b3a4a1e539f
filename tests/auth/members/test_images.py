"""A member's images are its own, and a pull has only the member's rights."""

import asyncio
import json
import os
import shutil
import subprocess
import tarfile
from contextlib import closing

import pytest

from asynccontainer.auth.principal import find_member
from asynccontainer.engine.service import LocalService
from tests.images.commit.scenario import fails, succeeds
from tests.images.store import paced
from tests.images.store.paced import PacedRegistry, bulky, layer_directories, until_reading
from tests.support.images import Layer, busybox_image, device, file, layer, write_image
from tests.support.registry import PASSWORD, USER, Registry, require, write_login
from tests.support.team import LAB_GID, PROJECT_GID

SECRET = layer(file("secret", "hers"), file("su", mode=0o4755), device("disk", 8, 0))


def pull(person, image, **variables):
    return person.cli("pull", "-q", image, env=person.env | variables)


def run(person, image, *flags):
    return person.cli("run", "--rm", "--network", "none", *flags, image, "cat", "/secret")


def listed(person):
    images = json.loads(succeeds(person.cli("images", "--json")))
    return sorted((each["owner"], each["id"], *each["names"]) for each in images)


def test_a_private_image_needs_ones_own_credentials_and_is_stored_once(team, tmp_path):
    alice, bob = team.alice, team.bob
    image = busybox_image(tmp_path / "oci", SECRET)
    with Registry(tmp_path / "registry", password=True) as registry:
        name = registry.push(f"{image.path}:latest", "lab/private:v1")
        roots_login = team.path / "docker/config.json"
        write_login(roots_login, registry.address)
        roots_login.chmod(0o600)
        team.env["DOCKER_CONFIG"] = str(roots_login.parent)
        agent = team.serve()
        team.env.pop("DOCKER_CONFIG", None)
        write_login(alice.path / ".docker/config.json", registry.address)
        alice.give(alice.path)
        assert succeeds(run(alice, name)) == "hers"

        assert listed(bob) == []
        for reference in (name, f"{registry.address}/lab/private@{image.digest}"):
            fails(run(bob, reference), "needs credentials")
        fails(run(bob, name, "--pull", "never"), "is not in the store")
        fails(pull(bob, name, HOME=str(alice.path)), "Permission denied")
        fails(pull(bob, name, REGISTRY_AUTH_FILE=str(roots_login)), "Permission denied")
        for ref in (name, image.id):
            fails(bob.cli("rmi", ref), "no image has the name or id")
        succeeds(bob.cli("prune", "--all"))

        write_login(bob.path / ".docker/config.json", registry.address)
        bob.give(bob.path)
        succeeds(pull(bob, name))
        assert len(layer_directories(team)) == 2
        newer = busybox_image(image.path, layer(file("secret", "newer")))
        registry.push(f"{newer.path}:latest", "lab/private:v1")
        succeeds(pull(bob, name))
        succeeds(bob.cli("prune"))

    succeeds(team.cli("agent", "stop"))
    agent.wait()
    team.serve()
    assert listed(team) == [("alice", image.id, name), ("bob", newer.id, name)]
    assert "OWNER" in succeeds(team.cli("images"))
    assert succeeds(run(bob, name)) == "newer"
    succeeds(bob.cli("rmi", name))
    assert listed(alice) == [("alice", image.id, name)]
    assert succeeds(run(alice, name)) == "hers"
    succeeds(team.cli("rmi", image.id))
    assert listed(alice) == layer_directories(team) == []


def test_a_local_image_is_read_as_its_caller_and_a_digest_proves_nothing(team):
    alice, bob = team.alice, team.bob
    image = busybox_image(team.path / "project/oci", SECRET)
    archive = image.path.parent / "image.tar"
    with tarfile.open(archive, "w") as packed:
        packed.add(image.path, ".")
    shutil.chown(image.path.parent, group=PROJECT_GID)
    image.path.parent.chmod(0o750)
    team.serve()
    for reference in (image.reference, f"oci-archive:{archive}"):
        succeeds(pull(alice, reference))
        fails(pull(bob, reference), "Permission denied")

    other_bytes = Layer(layer(file("x")).blob, SECRET.diff_id, SECRET.media_type)
    forged = write_image(bob.path / "forged", other_bytes)
    absent, linked = (write_image(bob.path / name, SECRET) for name in ("absent", "linked"))
    for each in (absent, linked):
        each.blob_file(SECRET.digest).unlink()
    linked.blob_file(SECRET.digest).symlink_to(image.blob_file(SECRET.digest))
    (bob.path / "magic.tar").symlink_to("/proc/self/fd/0")
    bob.give(bob.path)
    fails(pull(bob, forged.reference), "its content has the digest")
    fails(pull(bob, absent.reference), "lacks the file")
    fails(pull(bob, linked.reference), "Permission denied")
    fails(pull(bob, f"oci-archive:{bob.path}/magic.tar"), "Too many levels of symbolic links")
    assert listed(bob) == []

    (stored,) = team.state_dir.glob("images/layers/*/root/su")
    assert not stored.with_name("disk").exists()
    fails(alice.run("stat", stored), "Permission denied")
    image.path.parent.chmod(0o700)
    fails(run(alice, image.reference), "Permission denied")


def test_certificates_and_credential_helpers_have_the_members_rights(team, tmp_path):
    alice, bob = team.alice, team.bob
    image = write_image(tmp_path / "oci", SECRET)
    with Registry(tmp_path / "registry", tls=True, password=True) as registry:
        name = registry.push(f"{image.path}:latest", "lab/private:v1")
        authority = shutil.copy(registry.ca_file, alice.path / "0123abcd.0")
        helper = alice.path / "docker-credential-own"
        answer = json.dumps({"Username": USER, "Secret": PASSWORD})
        helper.write_text(f"#!/bin/sh\ncat /proc/self/status > ~/seen\ncat <<'.'\n{answer}\n.\n")
        helper.chmod(0o755)
        for person in (alice, bob):
            (person.path / ".docker").mkdir()
            (person.path / ".docker/config.json").write_text('{"credsStore": "own"}')
            person.give(person.path)
        team.serve()
        path = f"{alice.path}:{alice.env['PATH']}"
        for trust in ({"SSL_CERT_FILE": str(authority)}, {"SSL_CERT_DIR": str(alice.path)}):
            succeeds(pull(alice, name, PATH=path, **trust))
            fails(pull(bob, name, **trust), "is not trusted")
        named = {"PATH": path, "ASYNCCONTAINER_REGISTRY_CA": str(authority)}
        succeeds(pull(alice, name, **named))
        fails(pull(alice, name, PATH=path), "is not trusted")
        fails(pull(bob, name, **named), "Permission denied")
        own_copy = bob.give(shutil.copy(registry.ca_file, bob.path))
        fails(pull(bob, name, PATH=path, SSL_CERT_FILE=own_copy), "is not in PATH")

    lines = (alice.path / "seen").read_text().splitlines()
    seen = {key: set(values) for key, *values in map(str.split, lines)}
    assert seen["Uid:"] == seen["Gid:"] == {str(alice.uid)}
    assert seen["Groups:"] == set(map(str, (alice.gid, LAB_GID, PROJECT_GID)))
    assert seen["CapPrm:"] == {"0" * 16}


async def test_a_members_stalled_pulls_hold_up_only_its_own(team, site, tmp_path):
    alice, bob = (find_member(each.uid, each.gid, []) for each in (team.alice, team.bob))
    big = bulky("big")
    with (
        closing(PacedRegistry(tmp_path / "stalling")) as stalling,
        closing(PacedRegistry(tmp_path / "working")) as working,
    ):
        stalling.hold(big)
        names = [stalling.publish(tag, big, Cmd=[tag]) for tag in "abc"]
        async with site.engine() as engine:
            alices, bobs = (LocalService(engine.engine, each) for each in (alice, bob))
            stalled = [bobs.pull(name) for name in names[:2]]
            for steps in stalled:
                await until_reading(steps, big)
            third = asyncio.create_task(paced.pull(bobs, names[2]))
            await paced.pull(alices, working.publish("a", big))
            assert "c" not in stalling.requests
            assert await bobs.images() == []
            stalling.release()
            for steps in stalled:
                assert [step async for step in steps][-1].owner == bob.name
            await third
            assert (await engine.prune()).freed == 0
            assert len(layer_directories(site)) == 2


def test_a_members_pull_leaves_root_its_reserved_blocks(team):
    require("mkfs.ext4")
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("needs loop devices")
    disk = team.path / "disk"
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "50", disk, "96M"], check=True)
    team.state_dir.mkdir()
    subprocess.run(team.inside("mount", "-o", "loop", disk, team.state_dir), check=True)
    subprocess.run(team.inside("chmod", "700", team.state_dir), check=True)
    image = write_image(team.alice.path / "oci", layer(file("zeros", bytes(50 << 20))))
    team.alice.give(team.alice.path)
    agent = team.serve()
    try:
        fails(pull(team.alice, image.reference), "No space left")
        succeeds(team.cli("pull", image.reference))
    finally:
        agent.terminate()
        agent.wait()
