import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asynccontainer.errors import SpecError
from asynccontainer.spec.images import parse_reference

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("debian", "docker.io/library/debian:latest"),
        ("docker://debian:12", "docker.io/library/debian:12"),
        ("pytorch/pytorch:2.5_A-b", "docker.io/pytorch/pytorch:2.5_A-b"),
        ("index.docker.io/debian", "docker.io/library/debian:latest"),
        ("registry-1.docker.io/a/b", "docker.io/a/b:latest"),
        ("localhost", "docker.io/library/localhost:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("r.test", "docker.io/library/r.test:latest"),
        ("localhost/app", "localhost/app:latest"),
        ("host:5000/a__b/c--d", "host:5000/a__b/c--d:latest"),
        ("Host/app", "Host/app:latest"),
        ("R.Test/app", "r.test/app:latest"),
        ("[::1]:5000/app:1", "[::1]:5000/app:1"),
        (f"debian:12@{DIGEST}", f"docker.io/library/debian@{DIGEST}"),
    ],
)
def test_names_follow_dockers_rules(text, full):
    assert str(parse_reference(text)) == full
    assert parse_reference(full) == parse_reference(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "an image, such as"),
        ("Debian", "lower-case"),
        ("a//b", "lower-case"),
        ("r.test/a/../b", "lower-case"),
        ("r.test/a?b", "lower-case"),
        ("debian:", "a tag is"),
        ("debian:" + "x" * 129, "a tag is"),
        ("a" * 256, "at most 255"),
        ("debian@sha256:abc", "a digest is"),
        ("debian@", "a digest is"),
        (f"{DIGEST}@{DIGEST}", "an image id"),
        ("r.test:99999/a", "HOST:PORT"),
        ("./image.tar", "before a path"),
        ("oci:", "path is missing"),
        ("https://me:hush@r.test/a", "not a URL"),
        ("me:hush@r.test/a", "cannot hold credentials"),
        ("me:hush@r.test", "a digest is"),
    ],
)
def test_a_bad_name_says_why(text, words):
    with pytest.raises(SpecError, match=words) as failure:
        parse_reference(text)
    assert "hush" not in str(failure.value)


def test_a_path_and_its_tag_may_hold_colons(tmp_path):
    (tmp_path / "a:b").mkdir()
    for text, path, tag in [("a:b", "a:b", None), ("a:b:c:1", "a:b", "c:1"), ("x:y", "x", "y")]:
        reference = parse_reference(f"oci:{text}", tmp_path)
        assert (reference.path, reference.tag) == (str(tmp_path / path), tag)


PARTS = ["a", "B", "1", ".", ":", "/", "@", "-", "\n", "\0", "é", "oci", "localhost", DIGEST]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.lists(st.sampled_from(PARTS), max_size=7).map("".join))
def test_the_full_spelling_means_the_same(text):
    try:
        reference = parse_reference(text)
    except SpecError:
        return
    assert parse_reference(str(reference)) == reference
