"""Against Debian's docker-registry, filled by skopeo."""

import gzip
import shutil

import pytest

from tests.images.sources.samples import HOST, Sample, failure_of, layers_of, pull, source_of
from tests.support.registry import PASSWORD, Registry, write_login


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("plain")) as registry:
        yield registry


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    with Registry(directory, tls=True, password=True) as registry:
        registry.image = registry.push(Sample().layout(directory / "layout"), "team/app:v1")
        yield registry


def test_an_image_is_found_by_tag_and_by_digest(plain, sample, tmp_path):
    image = plain.push(sample.layout(tmp_path), "tagged")
    digest = sample.top["digest"]
    for name in (image, f"{image}:latest", f"{image}@{digest}", f"{image}:ignored@{digest}"):
        resolved, layers = pull(name)
        assert (resolved.digest, resolved.index_digest, layers) == (digest, None, sample.layers)


@pytest.mark.parametrize("form", ["oci", "v2s2"])
def test_an_index_gives_the_image_for_this_host(plain, sample, tmp_path, form):
    foreign = sample.image(sample.layers[:1], architecture="s390x")
    sample.top = sample.index((foreign, "linux/s390x"), (sample.top, f"linux/{HOST}"))
    flags = ("--all", "--format", form, "--dest-compress-format", "gzip")
    resolved, layers = pull(plain.push(sample.layout(tmp_path), f"index:{form}", *flags))
    assert resolved.index_digest not in (None, resolved.digest)
    assert [gzip.decompress(x) if x[:2] == b"\x1f\x8b" else x for x in layers] == sample.layers


def test_a_missing_tag_or_digest_is_named(plain, sample, tmp_path):
    image = plain.push(sample.layout(tmp_path), "some")
    assert f'the tag "v9" is not found in {image}' in failure_of(f"{image}:v9")
    assert f'the digest "sha256:{"0" * 64}" is not' in failure_of(f"{image}@sha256:{'0' * 64}")


def test_a_blob_damaged_in_the_registry_is_a_wrong_digest(plain, tmp_path):
    image = plain.push(Sample(1, size=77).layout(tmp_path), "damaged")
    digest = source_of(image).resolve().layers[0].digest
    plain.blob_file(digest).write_bytes(plain.blob_file(digest).read_bytes()[::-1])
    assert f'wrong digest in "{image}:latest": expected {digest}' in failure_of(image)


@pytest.mark.parametrize(
    "file", [".docker/config.json", ".config/containers/auth.json", "run/containers/auth.json"]
)
def test_a_private_registry_takes_the_users_credentials(private, sample, user, tmp_path, file):
    write_login(tmp_path / file, private.address)
    assert layers_of(private.image, environment=user, ca_file=str(private.ca_file)) == sample.layers


def test_wrong_or_missing_credentials_say_which(private, user, tmp_path):
    access = {"environment": user, "ca_file": str(private.ca_file)}
    assert "needs credentials" in failure_of(private.image, **access)
    write_login(tmp_path / ".docker/config.json", private.address, password="hunter2")
    message = failure_of(private.image, **access)
    assert f'refused the credentials from "{tmp_path}/.docker/config.json"' in message
    assert "hunter2" not in message


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_an_authority_is_trusted_only_when_named(private, sample, user, tmp_path, monkeypatch):
    write_login(tmp_path / ".docker/config.json", private.address, password=PASSWORD)
    monkeypatch.setenv("SSL_CERT_FILE", str(private.ca_file))
    assert "is not trusted" in failure_of(private.image, environment=user)

    trusting = user | {"SSL_CERT_FILE": str(private.ca_file)}
    assert layers_of(private.image, environment=trusting) == sample.layers
    assert layers_of(private.image, environment=user, insecure=[private.address]) == sample.layers
    (directory := tmp_path / ".config/containers/certs.d" / private.address).mkdir(parents=True)
    shutil.copy(private.ca_file, directory)
    assert layers_of(private.image, environment=user) == sample.layers


def test_a_bad_authority_file_is_named(private, tmp_path):
    file = tmp_path / "ca.crt"
    assert f'"{file}": No such file' in failure_of(private.image, ca_file=str(file))
    file.write_text("words")
    assert "not in PEM format" in failure_of(private.image, ca_file=str(file))
