"""Layouts and archives, as umoci and skopeo write them and as `docker save` lays them out."""

import gzip
import json
import os
import tarfile

import pytest

from asynccontainer.auth.principal import ROOT
from asynccontainer.images.sources import fingerprint
from asynccontainer.spec.images import parse_reference
from tests.images.sources.samples import failure_of, layers_of, pull, sha256, tar_of
from tests.support.registry import skopeo_copy, tool


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A directory with umoci's layout of two tags, and skopeo's archives of the tag "two"."""
    directory = tmp_path_factory.mktemp("made")
    (directory / "file").write_text("content")
    tool("umoci", "init", "--layout", "layout", cwd=directory)
    tool("umoci", "new", "--image", "layout:one", cwd=directory)
    for flags in (("/a",), ("/b", "--tag", "two")):
        insert = ("umoci", "insert", "--rootless", "--image", "layout:one", *flags[1:])
        tool(*insert, "file", flags[0], cwd=directory)
    tool("umoci", "config", "--image", "layout:two", "--config.cmd", "go", cwd=directory)
    skopeo_copy(f"oci:{directory}/layout:two", f"oci-archive:{directory}/oci-archive:two")
    skopeo_copy(
        f"oci:{directory}/layout:two", f"docker-archive:{directory}/docker-archive:team/app:two"
    )
    return directory


def check(image, **access):
    resolved, layers = pull(image, **access)
    tars = [gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data for data in layers]
    assert [sha256(tar) for tar in tars] == [layer.diff_id for layer in resolved.layers]
    assert ([tar[:2] for tar in tars], resolved.config.cmd) == ([b"a\0", b"b\0"], ("go",))


def test_a_layouts_tag_chooses_its_image(made):
    check(f"oci:{made}/layout:two")
    assert len(layers_of(f"oci:{made}/layout:one")) == 1
    assert 'several images; add ":TAG" to choose' in failure_of(f"oci:{made}/layout")
    assert 'the tag "x" is not found' in (message := failure_of(f"oci:{made}/layout:x"))
    assert '"one, two"' in message


@pytest.mark.parametrize("written", ["oci-archive", "docker-archive"])
@pytest.mark.parametrize("prefix", ["oci-archive", "docker-archive"])
@pytest.mark.parametrize("tag", ["", ":two"])
def test_either_prefix_reads_either_archive(made, written, prefix, tag):
    check(f"{prefix}:{made}/{written}{tag}")


@pytest.mark.parametrize("compressor", ["gzip", "zstd", "pzstd", "xz", "bzip2"])
@pytest.mark.parametrize("kind", ["oci-archive", "docker-archive"])
def test_an_archive_may_be_compressed(made, tmp_path, kind, compressor):
    packed = tool(compressor, "-c", made / kind)
    (file := tmp_path / "image").write_bytes(packed)
    check(f"{kind}:{file}", scratch=str(tmp_path))
    assert list(tmp_path.iterdir()) == [file]
    assert "expands past the limit" in failure_of(f"{kind}:{file}", max_expanded=1000)
    file.write_bytes(packed[: len(packed) // 2])
    assert "is damaged" in failure_of(f"{kind}:{file}")


def saved(config, layers, *tags):
    return {"Config": config, "Layers": layers, "RepoTags": list(tags) or None}


def archive(directory, files, *images):
    listing = {"manifest.json": json.dumps(images).encode()} if images else {}
    (directory / "image.tar").write_bytes(tar_of(files | listing))
    return f"docker-archive:{directory}/image.tar"


def test_the_old_layout_links_a_repeated_layer(sample, tmp_path):
    sample.top = sample.image(layers := [*sample.layers, sample.layers[0]])
    digest = sample.manifest["config"]["digest"]
    files = {f"{digest[7:]}.json": sample.blobs[digest], "c/layer.tar": "../a/layer.tar"}
    files |= {"./a/layer.tar": layers[0], "b/layer.tar": layers[1]}
    image = saved(f"{digest[7:]}.json", [f"{name}/layer.tar" for name in "abc"], "debian:12")
    name = archive(tmp_path, files, image, saved("other.json", [], "debian:11"))
    for tag in ("debian:12", "docker.io/library/debian:12", "12"):
        assert layers_of(f"{name}:{tag}") == layers
    assert "debian:12, debian:11" in failure_of(name)


def test_the_new_layout_is_verified(sample, tmp_path):
    blobs = [sample.manifest["config"], *sample.manifest["layers"]]
    config, *layers = [f"blobs/sha256/{blob['digest'][7:]}" for blob in blobs]
    assert layers_of(archive(tmp_path, sample.files(), saved(config, layers))) == sample.layers
    for name in (config, layers[1]):
        files = sample.files() | {name: b"{}"}
        assert "wrong digest" in failure_of(archive(tmp_path, files, saved(config, layers)))


@pytest.mark.parametrize("name", ["{}", "../outside", "link", "loop"])
def test_no_name_leads_out_of_an_archive(tmp_path, name):
    (outside := tmp_path / "outside").write_text("{}")
    files = {"link": str(outside), "loop": "loop"}
    assert "lacks the file" in failure_of(archive(tmp_path, files, saved(name.format(outside), [])))


def test_what_is_no_image_is_named(made, tmp_path):
    assert "not `export`" in failure_of(archive(tmp_path, {"bin/sh": b""}))
    assert "it has no index.json" in failure_of(f"oci:{tmp_path}")
    assert "No such file" in failure_of(f"oci-archive:{tmp_path}/absent")
    os.mkfifo(tmp_path / "index.json")
    assert "not a regular file" in failure_of(f"oci:{tmp_path}")

    header = tarfile.TarInfo("huge")
    header.type, header.size = tarfile.XHDTYPE, 1 << 32
    whole = (made / "docker-archive").read_bytes()
    for data in (b"", b"words" * 999, gzip.compress(b"words"), header.tobuf(), whole[:700]):
        (tmp_path / "bad").write_bytes(data)
        assert "is damaged, or is not a tar" in failure_of(f"docker-archive:{tmp_path}/bad")


def test_a_layouts_damage_is_named(sample, tmp_path):
    blob = sample.layout(tmp_path) / "blobs/sha256" / sha256(sample.layers[0])[7:]
    blob.write_bytes(sample.layers[1])
    assert "wrong digest" in failure_of(f"oci:{tmp_path}")
    blob.write_bytes(b"")
    assert "wrong size" in failure_of(f"oci:{tmp_path}")
    blob.unlink()
    assert "lacks the file" in failure_of(f"oci:{tmp_path}")


def test_a_fingerprint_changes_with_the_image(sample, tmp_path):
    reference = parse_reference(f"oci:{sample.layout(tmp_path)}")
    before = fingerprint(reference, ROOT)
    assert fingerprint(reference, ROOT) == before
    sample.change(annotations={})
    (tmp_path / "index.json").write_bytes(sample.files()["index.json"])
    assert fingerprint(reference, ROOT) != before
    assert fingerprint(parse_reference("debian"), ROOT) is None
