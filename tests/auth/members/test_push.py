"""A member pushes only its own images, and only with its own credentials."""

from tests.support.images import file, layer, write_image
from tests.support.registry import PASSWORD, USER, Registry


def test_a_member_pushes_as_itself(team):
    alice, bob = team.alice, team.bob
    image = write_image(alice.path / "image", layer(file("a")), Cmd=["a"])
    team.serve()
    with Registry(team.path / "registry", password=True) as registry:
        name = f"{registry.address}/alice/app:v1"
        assert alice.cli("pull", image.reference).returncode == 0
        assert alice.cli("tag", image.id, name).returncode == 0
        assert "asynccontainer login" in alice.cli("push", name).stderr
        login = ("login", "-u", USER, "--password-stdin", registry.address)
        assert alice.cli(*login, input=PASSWORD).returncode == 0
        assert (alice.path / ".docker/config.json").stat().st_uid == alice.uid
        assert "no image has the name" in bob.cli("push", name).stderr
        assert alice.cli("push", name).stdout.startswith("sha256:")
