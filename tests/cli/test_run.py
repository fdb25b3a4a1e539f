"""`run` and the filters of `ps`, with real containers."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.cli.helpers import assert_refused, detach
from tests.cli.terminal import on_terminal
from tests.support.images import busybox_image


@pytest.fixture
def run(site):
    image = busybox_image(site.path / "layout").reference

    def run(flags, script, **options):
        words = ["run", "--rm", "--network=none", *flags.split(), image, "sh", "-c", script]
        return site.cli(*words, cwd=site.path, **options)

    return run


def test_volumes_are_made_and_named_ones_last(site, run):
    assert_refused(run("-v ./new/out:/out -m 5", "true"), 125, "--memory: ")
    assert not (site.path / "new").exists()

    done = run("-v ./new/out:/out -v cache:/c -e A=1", "echo $A | tee /out/a /c/a; exit 3")
    assert (done.returncode, done.stdout) == (3, "1\n")
    assert (site.path / "new/out/a").read_text() == "1\n"
    assert run("-i --mount src=cache,dst=/c", "cat /c/a -", input="2\n").stdout == "1\n2\n"
    assert_refused(run("-m 5", "true"), 125, "--memory: ")


def test_tmpfs_has_its_options_under_a_read_only_root(run):
    done = run(
        "--read-only --tmpfs /tmp:size=64k,mode=750 --tmpfs /x:exec",
        "stat -c %a /tmp /x; for d in /tmp /x; do echo : >$d/a; chmod +x $d/a; $d/a; echo $?; done;"
        "head -c 99999 /dev/zero >/tmp/big; stat -c %s /tmp/big",
    )
    assert done.stdout.split() == ["750", "1777", "126", "0", str(60 * 1024)]


def test_the_hosts_ipc_is_shared_only_if_asked_for_and_without_our_leases(site, run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        site.settings["lease_dir"] = leases = Path(directory, "leases")
        leases.mkdir(0o755)
        (leases / "private").touch()
        script = f"readlink /proc/self/ns/ipc; find {directory}"
        ours = os.readlink("/proc/self/ns/ipc")
        assert run("--ipc host", script).stdout.split() == [ours, directory, str(leases)]
        [own] = run("", script).stdout.split()
        assert own != ours


def test_a_shell_on_a_terminal(site):
    image = busybox_image(site.path / "layout", Cmd=["sh"]).reference
    with on_terminal(site, "run", "-it", "--rm", "--net", "none", image) as terminal:
        terminal.expect("/ # ")
        terminal.press(b"tty; exit 4\r")
        assert terminal.finish() == 4
    assert b"/dev/pts/0" in terminal.screen


def test_ps_filters(site):
    live = detach(site, "sleep 1000", name="train-1", labels={"team": "a", "note": "x=y"})
    ended = detach(site, "true", name="eval", labels={"team": "b"})
    site.cli("wait", ended)
    for flags, expected in {
        "-f label=team": [live],
        "-a -f label=team -f label=note=x=y": [live],
        "-a --filter label=team=": [],
        "-f status=exited": [ended],
        "-f state=running -f state=terminated": [live, ended],
        "-a -f name=val": [ended],
    }.items():
        assert site.cli("ps", "-q", *flags.split()).stdout.split() == expected, flags
    assert_refused(site.cli("ps", "-f", "state=asleep"), 2, "unknown state")
    assert_refused(site.cli("ps", "-f", "colour=red"), 2, "unknown filter")
