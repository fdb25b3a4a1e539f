"""A member's groups, setuid programs, pid 1 and log."""

import json

from tests.support.site import sh


def test_a_members_process_options_stay_within_its_ids(team):
    team.serve()

    def run(person, script, **fields):
        done = person.cli("launch", "--rm", "-", input=json.dumps(sh(script, **fields)))
        return done.stdout.split() or done.stderr

    script = """
        cp /usr/bin/id /id; chmod 4755 /id
        echo $$ $(setpriv --reuid 5 /id -u) $(id -G) >/proc/1/fd/1
    """
    fields = {"init": False, "groups": [777], "no_new_privileges": False}
    assert run(team.alice, script, **fields) == ["1", "0", "0", "777"]
    assert run(team.alice, "echo hi >/proc/1/fd/1", user=1000) == ["hi"]
    assert run(team.carol, "echo hi >/proc/1/fd/1", user=1000) == ["hi"]
    for person in (team.alice, team.carol):
        assert run(person, "grep -z ^A= /proc/1/environ", user=1000, env={"A": "b"}) == ["A=b\0"]
    assert "beyond your subordinate ids" in run(team.alice, "true", groups=[4_000_000])
    assert "group 777" in run(team.carol, "true", groups=[777])
