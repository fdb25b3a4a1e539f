"""Completion, in the real shells."""

import os
import subprocess
import sys

import pytest

from asynccontainer.cli.args import parsing
from asynccontainer.cli.commands import completion
from tests.cli.helpers import detach
from tests.support.registry import require

NAME = "my $(touch oops) job"
# Each has the shell complete $LINE, and prints what it would offer.
ASKING = {
    "bash": """source <(asynccontainer completion bash); COMP_LINE=$LINE COMP_POINT=${#LINE}
        _asynccontainer; eval "printf '%s\\n' ${COMPREPLY[*]}" """,
    "fish": "asynccontainer completion fish | source; complete -C $LINE",
    # zsh completes only in its line editor, so this types the line, a Tab and Enter.
    "zsh": """zmodload zsh/zpty; zpty inner zsh -f
        zpty -w inner 'bindkey -e; autoload compinit; compinit -uD'
        zpty -w inner 'source <(asynccontainer completion zsh)'
        zpty -w inner "$LINE"$'\\t>offered; exit\\C-a\\ed\\edprint -r --'
        zpty -r inner >/dev/null; cat offered""",
}


@pytest.mark.parametrize("shell", ASKING)
def test_a_shell_completes_a_name_and_keeps_it_text(site, shell):
    require(shell)
    detach(site, "true", name=NAME)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = site.env | {"PATH": path, "HOME": str(site.path), "LINE": "asynccontainer logs m"}
    done = subprocess.run(
        [shell, "-c", ASKING[shell]], env=env, cwd=site.path, capture_output=True, timeout=60
    )
    assert done.stdout.decode() == f"{NAME}\n", done.stderr
    assert not (site.path / "oops").exists()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("la", "launch"),
        ("--state-dir ps pu", "pull push"),
        ("run --gp", "--gpus"),
        ("run -it --network ", "bridge host none default"),
        ("run --pull=n", "never"),
        ("run debian --gp", ""),
        ("completion ", "bash zsh fish"),
        ("launch ", ""),
        ("logs 'open", ""),
        ("--state-dir state logs ", ""),
    ],
)
def test_candidates(line, offered, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments, _ = parsing.parse(["completion", "bash", f"--line=asynccontainer {line}"])
    completion.completion(arguments, {})
    assert capfd.readouterr().out.split() == offered.split()
    assert os.listdir(tmp_path) == []
