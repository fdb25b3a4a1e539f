"""Documents are read as Go reads them, where a key matches in any letter case."""

import json

import pytest

from asynccontainer.errors import SpecError
from asynccontainer.images.sources.manifests import read_config
from asynccontainer.isolators.privileges.profile import load_profile
from tests.images.sources.samples import HOST, Sample, pull, sha256, tar_of
from tests.support.registry import tool


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(each) for key, each in value.items()}
    return list(map(shouted, value)) if isinstance(value, list) else value


def test_an_index_a_manifest_and_a_config_match_in_any_case(server, sample):
    config = {"user": "1000", "cmd": ["a"], "WORKINGDIR": "/w", "labels": {"Kept": "As Is"}}
    sample.top = sample.image(sample.layers, CONFIG=config)
    image = sample.add("manifest.v1+json", shouted(sample.manifest))
    entries = [
        sample.image([]) | {"platform": {"os": "windows"}},
        image | {"platform": {"os": "linux", "architecture": HOST}},
    ]
    sample.top = sample.add("index.v1+json", shouted({"manifests": entries}))
    resolved, layers = pull(server.image)
    found = resolved.config
    assert (found.user, found.cmd, found.working_dir) == ("1000", ("a",), "/w")
    assert (found.labels, layers) == ({"Kept": "As Is"}, sample.layers)


def test_a_saved_archives_manifest_matches_in_any_case(tmp_path):
    [layer] = Sample(1).layers
    config = json.dumps({"RootFS": {"DIFF_IDS": [sha256(layer)]}}).encode()
    listed = json.dumps([{"config": "c", "layers": ["l"], "repotags": ["app:v1"]}]).encode()
    (tmp_path / "a.tar").write_bytes(tar_of({"c": config, "l": layer, "manifest.json": listed}))
    assert pull(f"docker-archive:{tmp_path}/a.tar:app:v1")[1] == [layer]


@pytest.mark.parametrize(
    ("fields", "user"),
    [
        ('"config": {"User": "1", "user": "2"}', "2"),
        ('"config": {"user": "1", "User": "2", "user": "3"}', "3"),
        ('"config": {"User": "1", "USER": null}', "1"),
        ('"config": {"User": "1"}, "Config": {"Cmd": ["a"]}', "1"),
        ('"config": {"U\\u017fer": "1"}', "1"),
    ],
)
def test_repeated_keys_give_what_skopeo_reads(tmp_path, fields, user):
    sample = Sample(0)
    config = f'{{"os": "linux", "architecture": "{HOST}", {fields}}}'.encode()
    assert read_config(config, 0, "it")[0].user == user
    sample.change(config=sample.add("config.v1+json", config))
    seen = tool("skopeo", "inspect", "--config", f"oci:{sample.layout(tmp_path)}:v1")
    assert json.loads(seen)["config"]["User"] == user


def test_a_seccomp_profile_matches_in_any_case_and_a_misspelt_key_is_still_refused(tmp_path):
    rule = {"names": ["mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}

    def compiled(document):
        (tmp_path / "p.json").write_text(json.dumps(document))
        return load_profile(str(tmp_path / "p.json"), frozenset())

    assert compiled(shouted(profile)) == compiled(profile)
    with pytest.raises(SpecError, match="syscals"):
        compiled(profile | {"syscals": []})
