"""What `launch` says about its containers, and that it follows however many there are."""

import subprocess

import pytest

from asynccontainer.cli.display.narration import Narrator


def test_each_message_is_said_once_in_whichever_state_it_comes(capfd):
    narrator = Narrator()
    for state, message in [
        ("provisioning", None),
        ("provisioning", "waiting to pull"),
        ("provisioning", "waiting to pull"),
        ("queued", "waiting for a GPU; a warning"),
        ("preparing", "a warning"),
        ("running", "a warning"),
        ("running", "waiting for room"),
        ("terminated", "it ran past its timeout"),
    ]:
        narrator.tell({"state": state, "message": message, "progress": [], "reason": None})
    assert capfd.readouterr().err.replace("asynccontainer: ", "").splitlines() == [
        "waiting to pull",
        "queued: waiting for a GPU; a warning",
        "waiting for room",
        "it ran past its timeout",
    ]


@pytest.mark.needs_cgroup("cpu", "memory")
def test_more_instances_than_the_limit_on_open_files_are_all_followed(site):
    site.start_agent()
    app = site.spec_file({"id": "/many", "cmd": "echo done", "instances": 30, "cpus": 0.5})
    limited = ["sh", "-c", 'ulimit -n 24; exec "$@"', "sh", *site.command("launch", "--rm", app)]
    done = subprocess.run(limited, env=site.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n" * 30), done.stderr
