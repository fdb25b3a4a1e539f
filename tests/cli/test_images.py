"""`pull`, `images`, `rmi` and `prune`, and a launch that has to pull."""

import json
import os

import pytest

from asynccontainer.client.environment import pull_environment
from tests.cli.helpers import ask, assert_refused
from tests.support.images import busybox_image, file, layer, write_image
from tests.support.registry import PASSWORD
from tests.support.relay import held_image, start_stranger


def short(digest):
    return digest.removeprefix("sha256:")[:12]


def test_an_image_is_pulled_listed_and_removed_by_the_callers_relative_path(site):
    image = busybox_image(site.path / "layout", layer(file("a", "a")))
    done = site.cli("pull", "oci:layout:latest", cwd=site.path)
    assert (done.returncode, done.stdout) == (0, f"{image.id}\n"), done.stderr
    heading, *lines = done.stderr.splitlines()
    assert heading.startswith(f"asynccontainer: pulling {image.reference}: 2 layers, ")
    assert sorted(line.split(",")[0] for line in lines) == sorted(
        f"asynccontainer: layer {short(each.digest)}: done" for each in image.layers
    )
    assert site.cli("pull", image.reference).stderr.count(": stored, ") == 2
    assert site.cli("pull", "-q", image.reference).stderr == ""

    pulled = ask(site, "pull", image.reference)
    assert ask(site, "images") == [pulled]
    assert (pulled["digest"], pulled["names"]) == (image.digest, [image.reference])
    assert site.cli("images", "-q").stdout == f"{short(image.id)}\n"
    row = site.cli("images").stdout.splitlines()[1].split()
    assert (row[0], row[-1]) == (short(image.id), image.reference)

    done = site.cli("rmi", "nothing", "oci:layout:latest", "--json", cwd=site.path)
    assert (done.returncode, json.loads(done.stdout)) == (1, {"freed": pulled["size"]})
    assert "nothing" in done.stderr
    assert ask(site, "images") == []


def test_prune_says_what_it_gave_back_and_rmi_spares_what_is_used(site):
    old = busybox_image(site.path / "layout", layer(file("old", bytes([1]) * (3 << 20))))
    site.cli("pull", old.reference)
    new = busybox_image(site.path / "layout", Cmd=["true"])
    id = site.cli("launch", "-d", site.spec_file({"image": new.reference})).stdout.strip()
    assert site.cli("wait", id).returncode == 0
    assert_refused(site.cli("rmi", short(new.id)), 1, "is used by")

    done = site.cli("prune")
    assert done.stdout.split() == [id, old.id]
    assert "removed 1 container and 1 image; the image store freed 3 MiB" in done.stderr
    [kept] = ask(site, "images")
    assert ask(site, "prune", "-a") == {"containers": [], "images": [new.id], "freed": kept["size"]}


def test_an_images_text_reaches_no_terminal_as_it_is(site):
    escape = "\x1b]0;title\x07\x9b2J"
    named = busybox_image(site.path / "layout", tag=escape, User=escape, Cmd=["true"])
    foreign = write_image(site.path / "foreign", architecture=escape)
    for arguments, code in (
        (["pull", named.reference], 0),
        (["pull", "--json", named.reference], 0),
        (["images"], 0),
        (["launch", site.spec_file({"image": named.reference})], 125),
        (["ps", "-a"], 0),
        (["events", "--no-follow"], 0),
        (["rmi", named.reference], 1),
        (["pull", foreign.reference], 1),
    ):
        done = site.cli(*arguments)
        said = done.stdout + done.stderr
        assert done.returncode == code, said
        assert "title" in said
        assert said.replace("\n", "").isprintable(), said


@pytest.mark.parametrize("command", [["pull"], ["launch"], ["launch", "-d"]], ids=" ".join)
def test_the_next_agent_resumes_a_pull_with_the_callers_credentials(site, monkeypatch, command):
    with held_image(site.path, monkeypatch) as relay:
        agent = start_stranger(site)
        what = relay.name if command == ["pull"] else site.spec_file({"image": relay.name})
        client = site.popen(*command, what, text=True)
        assert relay.held.acquire(timeout=60)
        agent.kill()
        agent.wait()
        start_stranger(site)
        relay.open.set()
        stdout, stderr = client.communicate()
    assert client.returncode == 0, stderr
    assert stderr.count("pulling") == 1
    assert all(stderr.count(short(each.digest)) == 1 for each in relay.image.layers)
    ids = ask(site, "ps", "-aq")
    expected = {"pull": [relay.image.id], "launch": ["ran"], "-d": ids}
    assert stdout.split() == expected[command[-1]]
    assert len(ids) == (command != ["pull"])
    kept = [path for path in site.state_dir.iterdir() if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in kept)


def test_a_failed_pull_is_one_message_and_the_launchs_own_code(site, monkeypatch):
    with held_image(site.path, monkeypatch) as relay:
        missing = relay.name.replace(":latest", ":absent")
        assert_refused(site.cli("pull", missing), 1, "absent")
        for flags in ([], ["-d"]):
            done = site.cli("launch", "--rm", *flags, site.spec_file({"image": missing}))
            assert_refused(done, 125, "absent")


def test_only_what_a_pull_needs_leaves_the_caller(monkeypatch, tmp_path):
    needed = {"HOME": "/h", "https_proxy": "p", "XDG_RUNTIME_DIR": "/r", "AWS_PROFILE": "a"}
    others = {"HF_TOKEN": "secret", "LD_PRELOAD": "x.so", "PYTHONPATH": "."}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", needed | others | {"DOCKER_CONFIG": "here"})
    assert pull_environment() == needed | {"DOCKER_CONFIG": str(tmp_path / "here")}
