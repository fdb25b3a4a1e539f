"""Members start and pause their own containers, and nobody else's."""

import json

from tests.support.site import sh


def test_a_member_starts_and_pauses_only_its_own_container(team):
    team.serve()
    alice, spec = team.alice, json.dumps(sh("exec sleep 600", name="dev"))
    id = alice.cli("launch", "--no-start", "--rm", "-", input=spec).stdout.strip()
    (alice.path / "note").write_text("hers")
    alice.give(alice.path)
    for command in ["cp note dev:/note", "start dev", "pause dev", "restart -t 0 dev"]:
        done = alice.cli(*command.split())
        assert done.returncode == 0, done.stderr
    assert alice.cli("exec", "dev", "cat", "/note").stdout == "hers"
    assert {each["user"] for each in json.loads(alice.cli("top", "--json", id).stdout)} == {"alice"}
    for command in ("start", "restart", "pause", "top"):
        assert "no container has the id" in team.bob.cli(command, id).stderr
