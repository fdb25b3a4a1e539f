"""Arguments, help, and the commands that need neither an agent nor root."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from asynccontainer import Spec, __version__
from asynccontainer.cli.args import parsing
from asynccontainer.cli.args.catalog import COMMANDS
from asynccontainer.settings.sources import OPTIONS, flag
from asynccontainer.spec import json_schema
from tests.cli.helpers import assert_refused

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cli(tmp_path):
    """Runs the installed command, and fails the test if that made a state directory."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("ASYNCCONTAINER_")}
    env["ASYNCCONTAINER_STATE_DIR"] = str(tmp_path / "state")

    def run(*arguments, input=""):
        command = [Path(sys.executable).with_name("asynccontainer"), *arguments]
        return subprocess.run(
            command, input=input, env=env, cwd=tmp_path, capture_output=True, text=True
        )

    yield run
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--state-dir /a_b rm x y -f",
        "--state_dir=/a_b rm -f x y",
        "rm x --state_dir /a_b y --force",
        "--state-dir /other rm x -f y --state-dir=/a_b",
    ],
)
def test_settings_go_anywhere_with_either_spelling(line):
    arguments, given = parsing.parse(line.split())
    assert (arguments.command, arguments.refs, arguments.force) == ("rm", ["x", "y"], True)
    assert given["state_dir"] == "/a_b"


def test_a_value_is_never_taken_for_a_command_or_a_flag():
    arguments, given = parsing.parse(["--state-dir", "ps", "launch", "--", "--a_b.json"])
    assert (arguments.command, arguments.spec, given["state_dir"]) == ("launch", "--a_b.json", "ps")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example_that_parses(name, capfd):
    with pytest.raises(SystemExit, match="0"):
        parsing.parse([name, "--help"])
    text = capfd.readouterr().out
    assert text.startswith(f"usage: asynccontainer {name} ")
    _program, *example = shlex.split(text.partition("\nexample:\n")[2].partition(" > ")[0])
    assert parsing.parse(example)[0].command == name


def test_help_and_the_manual_name_every_command_and_setting(cli):
    done = cli("--help")
    assert (done.returncode, done.stderr) == (0, "")
    manual = (ROOT / "docs/cli.md").read_text()
    for word in [*COMMANDS, *(flag(name) for name, _, _ in OPTIONS)]:
        assert f"  {word} " in done.stdout
        assert f"| `{word}" in manual


def test_the_manual_names_every_field_and_every_flag_of_run():
    spec, run = ((ROOT / f"docs/{page}.md").read_text() for page in ("spec", "cli"))
    assert [name for name in Spec.__struct_fields__ if f"`{name}" not in spec] == []
    flags = [each.names for each in COMMANDS["run"].arguments if each.is_flag]
    assert [names for names in flags if not any(f"`{name}" in run for name in names)] == []


def test_version(cli):
    assert cli("--version").stdout == f"asynccontainer {__version__}\n"


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 2, "name a command"),
        ("lanch a.json", 2, "did you mean 'launch'?"),
        ("a.json", 2, "did you mean 'launch a.json'?"),
        ("\x1b[2J", 2, "unknown command"),
        ("-a ps", 2, "goes after the command"),
        ("ps --jsno", 2, "did you mean '--json'?"),
        ("ps -z", 2, "does not take '-z'"),
        ("ps --state-dir", 2, "expected one argument"),
        ("kill -15 a", 2, "did you mean --signal 15?"),
        ("rm a -f -1", 2, "does not take '-1'"),
        ("run --env=-- a", 125, "--env cannot have the value '--'"),
        ("kill -s NONE a", 2, "not a signal"),
        ("stop --grace nan a", 2, "not a number of seconds"),
        ("logs --tail -1 a", 2, "not a number of lines"),
        ("agent stop --check", 2, "either"),
        ("agent --check --resources gpus:4.9", 1, "unsigned integer"),
        ("launch", 125, "SPEC"),
        ("launch --gpus 1 a.json", 125, "unknown flag '--gpus'"),
        ("launch --json a.json", 125, "needs -d"),
        ("launch a.json", 125, "No such file"),
        ("launch -", 125, "the spec is empty"),
        ("launch /dev/zero", 125, "at most 1 MiB"),
        ("validate .", 1, "Is a directory"),
        ("pull Not/A/Name", 1, "not an image reference"),
        ("pull https://a.example/b", 1, "not a URL"),
        ("ps --socket nothing.sock", 1, "no agent listens"),
    ],
)
def test_bad_usage_gets_its_cause_and_starts_nothing(cli, line, code, cause):
    assert_refused(cli(*line.split()), code, cause)


def test_validate_prints_the_spec_in_full(cli):
    example = ROOT / "examples/volume.json"
    assert json.loads(cli("validate", example).stdout) == Spec.load(example).to_dict()


def test_paths_on_standard_input_start_at_the_working_directory(cli, tmp_path):
    done = cli("validate", "-", input='{"command": "ls", "rootfs": "."}')
    assert json.loads(done.stdout)["rootfs"] == str(tmp_path)


def test_schema_prints_the_schema(cli):
    assert json.loads(cli("schema").stdout) == json_schema()


def test_stopping_no_agent_is_no_failure(cli):
    done = cli("agent", "stop")
    assert (done.returncode, done.stdout) == (0, "")
    assert "no agent is running" in done.stderr
