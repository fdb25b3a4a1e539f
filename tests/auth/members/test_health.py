"""A member's health checks."""

from tests.support.images import busybox_image


def test_a_member_waits_for_the_health_of_its_own_container_only(team):
    team.serve()
    run = ("run", "--network", "none")
    image = busybox_image(team.path / "image").reference
    check = ("--health-cmd", "test $(id -u) = 0", "--health-interval", "0.05")
    db = team.alice.cli(*run, "-d", "--name", "db", *check, image, "sleep", "600")
    assert db.returncode == 0, db.stderr
    after = (*run, "--after", "db:healthy", image, "true")
    assert team.alice.cli(*after).returncode == 0
    assert "after: no container" in team.bob.cli(*after).stderr
