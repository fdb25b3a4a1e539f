"""A member's health checks."""


def test_a_member_waits_for_the_health_of_its_own_container_only(team):
    team.serve()
    run = ("run", "--network", "none", "--rootfs")
    check = ("--health-cmd", "test $(id -u) = 0", "--health-interval", "0.05")
    db = team.alice.cli(*run, "-d", "--name", "db", *check, "/", "sleep", "600")
    assert db.returncode == 0, db.stderr
    after = (*run, "--after", "db:healthy", "/", "true")
    assert team.alice.cli(*after).returncode == 0
    assert "after: no container" in team.bob.cli(*after).stderr
