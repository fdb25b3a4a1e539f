"""Spec files as people save them."""

import codecs
import json
import os
import pickle
from pathlib import Path

import pytest

from asynccontainer import Spec, SpecError
from asynccontainer.errors import GpuShareError
from asynccontainer.spec import decode_spec

WORDS = "héllo мир 世界 مرحبا 🙂"
DATA = {"command": ["echo", WORDS], "resources": {"cpus": 2}}
TEXT = json.dumps(DATA, indent=2, ensure_ascii=False)

SAVED = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "two boms": codecs.BOM_UTF8 + TEXT.encode("utf-8-sig"),
    "powershell": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a bom": TEXT.encode("utf-16-le"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "tabs and blank lines": f"\n\n{TEXT}\n\n".replace("  ", "\t").encode(),
    "escapes on one line": json.dumps(DATA).encode(),
    "quoted number": TEXT.replace("2", '"2"').encode(),
    "decimal point": TEXT.replace("2", "2.0").encode(),
}


def read(raw):
    return decode_spec(raw.encode() if isinstance(raw, str) else raw, Path("/"), "job.json")


def refusal(raw):
    with pytest.raises(SpecError) as caught:
        read(raw)
    return str(caught.value)


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_spec(way):
    spec = read(SAVED[way])
    assert (spec.command, spec.resources.cpus) == (("echo", WORDS), 2)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "column", "cause"),
    [
        ("// why", 1, "no comments"),
        ('"name": "a" /* why */', 13, "no comments"),
        ("# why", 1, "no comments"),
        ('"name": "a",', 12, "trailing comma"),
        ('"devices": ["a",]', 16, "trailing comma"),
        ('"command": "b"', 1, "command: this key is repeated"),
        ('"env": {"A": "1", "\\u0041": "2"}', 19, "env.A: this key is repeated"),
        ('"nmae": "a"', 1, 'did you mean "name"?'),
        ('"resources": {"memory": 512}', 15, "resources.memory: 512 is under"),
        ('"volumes": ["/:/a", {"source": "/", "target": "b"}]', 37, "volumes[1].target"),
        ("'name': 'a'", 1, "straight double quotes"),
        ('"name": \u201ca\u201d', 9, "straight double quotes"),
        ('"read_only": True', 14, "true, false and null"),
        ('"name":\u00a0"a"', 8, "U+00A0"),
        ('"name": "a" "user": "b"', 13, "a comma"),
        ('"name" "a"', 8, "a colon"),
        ('name: "a"', 1, "double quotes"),
        ('"rootfs": "C:\\data"', 14, "backslash"),
        ('"name": "a', 11, "line break"),
        ('"priority": NaN', 1, "a whole number"),
        pytest.param('"priority": ' + "9" * 5000, 1, "a whole number", id="huge number"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_column(line, column, cause, line_end):
    message = refusal(line_end.join(["{", '"command": "a",', line, "}"]))
    assert message.startswith(f"job.json, line 3, column {column}: ")
    assert cause in message
    assert message.isprintable()


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "the spec is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "the spec is empty"),
        (b'{"command": "a"', "ends too early"),
        (b'{"command": "a"}{"command": "b"}', "one JSON object"),
        (b'[{"command": "a"}]', "expected an object"),
        (b"null", "expected an object"),
        (b'```json\n{"command": "a"}\n```', "Markdown fence"),
        ('{"command": "café"}'.encode("cp1252"), "column 17: not UTF-8 or UTF-16"),
    ],
)
def test_a_file_that_is_no_spec_says_what_it_is(raw, cause):
    assert cause in refusal(raw)


def test_text_that_looks_like_a_mistake_stays_text():
    script = 'curl http://a/ # [1,] {"a": 1, "a": 2} \\'
    assert read(json.dumps({"command": script})).command[-1] == script


def test_the_size_limit_is_one_mebibyte():
    largest = b'{"command": "a"}'.ljust(2**20)
    assert read(largest).command[-1] == "a"
    assert "at most 1 MiB" in refusal(largest + b" ")


def test_the_depth_limit_is_32_levels():
    def nested(levels):
        return (
            '{"command": "a", "isolators": {"x": ' + "[" * (levels - 2) + "]" * (levels - 2) + "}}"
        )

    assert "x" in read(nested(32)).isolators
    assert "over 32 levels" in refusal(nested(33))
    assert "over 32 levels" in refusal(nested(400_000))
    assert "over 32 levels" in refusal("[" * 1_000_000)


def test_relative_paths_start_at_the_directory_of_the_file(folder):
    (folder / "data/job.json").write_text('{"command": "ls", "volumes": [".:/work"]}')
    assert Spec.load("data/job.json").volumes[0].source == str(folder / "data")


@pytest.mark.parametrize(
    ("path", "cause"),
    [("nothing", "does not exist"), ("data", "a directory"), ("pipe", "not a regular file")],
)
def test_load_refuses_what_is_not_a_file(folder, path, cause):
    os.mkfifo("pipe")
    with pytest.raises(SpecError, match=cause):
        Spec.load(path)


def test_a_bad_share_has_an_error_of_its_own_to_which_the_pool_can_be_added():
    with pytest.raises(GpuShareError) as caught:
        read('{"command": "a", "resources": {"gpus": {"share": 2}}}')
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.problem.startswith("job.json, line 1, column 41: resources.gpus.share: expected")
    assert str(error) == f"{error.problem}; `asynccontainer gpus` lists what the pool has"
