"""Without root, an image has the owners that its container saw."""

from tests.images.commit import scenario


def test_an_image_holds_the_changes_with_the_containers_ids(site, request):
    image = scenario.base_image(site.path)
    scenario.commit_changes(site.cli, image.reference)
    has_many_ids = request.node.callspec.params["site"] == "subordinate"
    scenario.assert_holds_the_changes(site.cli, image, has_many_ids=has_many_ids)
    scenario.assert_a_single_user_owns_what_it_made(site.cli, image, site.path / "layout")


def test_a_commit_says_so_if_the_container_cannot_be_frozen(site):
    image = scenario.base_image(site.path).reference
    scenario.succeeds(site.cli("run", "--network=none", "-d", "--name=c", image, "sleep", "600"))
    can_freeze = site.cli("pause", "c").returncode == 0
    scenario.succeeds(done := site.cli("commit", "c"))
    assert ("could not be frozen" in done.stderr) is not can_freeze
