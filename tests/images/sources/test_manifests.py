"""Indexes, manifests and configs: what is chosen, and what is refused."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asynccontainer.errors import Error
from asynccontainer.images.sources import Config, manifests
from tests.images.sources.samples import HOST, OCI, Sample, failure_of, pull, sha256
from tests.images.sources.scripted import Reply


def test_an_index_with_attestations(server, sample):
    own, wanted = sample.top, set(sample.blobs)
    sample.top = sample.index(
        (sample.image([b"proof"], os="unknown", architecture="unknown"), "unknown/unknown"),
        (sample.image([b"foreign"], architecture="s390x"), "linux/s390x"),
        (sample.image([b"windows"], os="windows"), f"windows/{HOST}"),
        (sample.image([b"tuned"]), f"linux/{HOST}/v9"),
        (own, f"linux/{HOST}"),
    )

    def script(request):
        kinds = (f"{OCI}.index.v1+json", f"{OCI}.manifest.v1+json")
        accepts = all(kind in request.headers.get("Accept", "") for kind in kinds)
        return "/manifests/" in request.path and not accepts and Reply(404)

    server.script = script
    resolved, layers = pull(server.image)
    assert layers == sample.layers
    assert (resolved.digest, resolved.index_digest) == (own["digest"], sample.top["digest"])
    fetched = [request.path.rpartition("/")[2] for request in server.requests]
    assert sorted(fetched) == sorted({"v1", *wanted})


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_foreign_architecture_is_named(server, sample, is_listed):
    sample.top = sample.image(sample.layers, architecture="s390x")
    if is_listed:
        sample.top = sample.index((sample.top, "linux/s390x"), (sample.top, "unknown/unknown"))
    assert 'foreign architecture or system: it has "linux/s390x"\n' in failure_of(server.image)
    assert not server.asked(sha256(sample.layers[0]))


@pytest.mark.parametrize(
    "config",
    [
        None,
        {},
        dict.fromkeys(("Labels", "Env", "Entrypoint", "Cmd", "Volumes", "User", "WorkingDir")),
        {"Entrypoint": [""], "Env": ["NAME", "=x"]},
    ],
)
def test_nulls_in_the_config(serve, config):
    assert pull(serve(Sample(config=config)).image)[0].config == Config()


def test_the_config_is_read(serve):
    given = {"Entrypoint": "/e", "Cmd": ["a", ""], "Env": ["A=1", "B=x=y", "A=2", "C="]}
    given |= {"WorkingDir": "/w", "User": "u:g", "StopSignal": "SIGINT", "Labels": {"k": None}}
    assert pull(serve(Sample(config=given)).image)[0].config == Config(
        entrypoint=("/e",),
        cmd=("a", ""),
        env={"A": "2", "B": "x=y", "C": ""},
        working_dir="/w",
        user="u:g",
        stop_signal="SIGINT",
        labels={"k": ""},
    )


def test_an_image_may_have_no_layer_or_the_most_allowed(server, sample):
    for count in (0, manifests.MAX_LAYERS):
        sample.top = sample.image([b"same"] * count)
        assert pull(server.image)[1] == [b"same"] * count


LAYER = {"digest": sha256(b""), "size": 0}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layers": [LAYER] * 257}, "257 layers, over the limit of 256"),
        ({"layers": [LAYER]}, "it lists 2 layers, and the manifest 1"),
        ({"layers": [LAYER | {"digest": "sha256:../../x"}]}, "Expected a digest"),
        ({"layers": [LAYER | {"digest": sha256(b"") + "\n"}]}, "Expected a digest"),
        ({"layers": [LAYER | {"size": -1}]}, "malformed manifest"),
        ({"layers": [LAYER | {"mediaType": f"{OCI}.layer.v1.tar+gzip+encrypted"}]}, "only tar"),
        ({"config": LAYER | {"size": 9 << 20}}, "config over the limit of 8 MiB"),
        ({"config": LAYER | {"mediaType": "application/vnd.helm"}}, "not a container image"),
        ({"config": None}, "names no config"),
        ({"schemaVersion": 1}, "retired schema 1"),
        ({"manifests": []}, "both an index and an image"),
        ({"config": None, "layers": None, "manifests": []}, "lists no image"),
        ({"config": None, "layers": None, "manifests": [LAYER | {"size": 5 << 20}]}, "of 4 MiB"),
    ],
)
def test_a_bad_manifest_is_refused_before_any_layer(server, sample, fields, words):
    sample.change(**fields)
    assert words in failure_of(server.image)
    assert len(server.requests) <= 2


def test_indexes_nest_only_so_deep(server, sample):
    for _ in range(manifests.MAX_NESTING):
        sample.top = sample.index((sample.top, f"linux/{HOST}"))
    assert pull(server.image)[1] == sample.layers
    sample.top = sample.index((sample.top, f"linux/{HOST}"))
    assert "nested over 4 deep" in failure_of(server.image)


@pytest.mark.parametrize(
    ("config", "words"), [({"Cmd": ["a\0"]}, "NUL"), ({"Env": 5}, "$.config.Env")]
)
def test_a_bad_config_is_refused(serve, config, words):
    assert words in failure_of(serve(Sample(config=config)).image)


def test_deep_json_is_refused(server):
    server.script = lambda _: Reply(body=b'{"x":' + b"[" * 1_000_000)
    assert "malformed manifest" in failure_of(server.image)


KEYS = "config layers manifests digest size mediaType platform os rootfs diff_ids Env Cmd"
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.just(LAYER),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(JSON, JSON)
def test_any_json_gives_an_image_or_an_error(manifest, config):
    def fetch(_):
        return json.dumps(config).encode()

    for top in (manifest, {"config": LAYER}):
        with suppress(Error):
            data = json.dumps(top).encode()
            resolved = manifests.resolve(data, "d", manifests=fetch, blobs=fetch, where="it")
            assert resolved.config_digest == LAYER["digest"]
