"""A member's commit has the member's ids, and is that member's alone."""

from tests.images.commit import scenario
from tests.images.commit.scenario import fails, succeeds


def test_a_members_image_holds_its_changes_and_reaches_others_only_as_an_archive(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    image = scenario.base_image(team.path)
    team.serve()
    id = scenario.commit_changes(alice.cli, image.reference)
    scenario.assert_holds_the_changes(alice.cli, image, has_many_ids=True)
    scenario.assert_a_single_user_owns_what_it_made(alice.cli, image, alice.path)
    scenario.commit_changes(carol.cli, image.reference)
    scenario.assert_holds_the_changes(carol.cli, image, has_many_ids=False)

    fails(bob.cli("commit", "changed", "stolen"), "no container")
    fails(bob.cli("save", "-o", "stolen.tar", id), "no image has the name or id")
    fails(bob.cli("tag", id, "stolen"), "no image has the name or id")
    fails(bob.cli("run", "--network=none", "--rm", id, "true"), "is an image's id")
    fails(bob.cli("save", "-o", alice.path / "planted.tar", "mine"), "no image")
    fails(alice.cli("save", "-o", bob.path / "planted.tar", "mine"), "Permission denied")
    succeeds(bob.cli("load", input=succeeds(alice.cli("save", "mine", text=False)), text=False))
    assert (
        succeeds(
            bob.cli("run", "--network=none", "--rm", "mine", "stat", "-c", "%u", "/srv/setuid")
        )
        == "1000\n"
    )
