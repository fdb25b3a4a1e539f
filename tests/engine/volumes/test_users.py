"""The volumes of members of a shared agent, and of a user's own engine."""

import json
import os

import pytest

from tests.support.images import busybox_image, file, folder, layer
from tests.support.site import UserSite
from tests.support.team import Team

pytestmark = pytest.mark.needs_root("it makes accounts")
RUN = ("run", "--network", "none")


def image_in(directory):
    files = layer(
        folder("data", 0o700, uid=1200, gid=1200),
        file("data/rows", "seed", uid=1200, gid=1200),
        folder("state", 0o700, uid=1000, gid=1000),
    )
    return busybox_image(directory / "layout", files, Volumes={"/state": {}}).reference


def said(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def team(tmp_path):
    team = Team(tmp_path)
    team.serve('[quotas.users.bob]\ndisk = "1g"\n')
    yield team
    assert team.close() == [], "the test left these behind"


def test_a_members_volumes_lie_in_its_home_and_are_touched_with_its_rights(team):
    alice, bob = team.alice, team.bob
    image = image_in(alice.path)
    script = "stat -c %u /data /data/rows /state; echo mine > /state/file"
    flags = ("--name", "job", "-v", "rows:/data")
    assert said(alice.cli(*RUN, *flags, image, "sh", "-c", script)) == ["1200", "1200", "1000"]
    store = alice.path / ".local/state/asynccontainer" / os.uname().nodename / "volumes"
    assert (store / "rows/rows").stat().st_uid == alice.subordinate_ids[1199]
    said(alice.cli("cp", "job:/state/file", "copied"))
    assert (alice.path / "copied").read_text() == "mine\n"
    for asker in (alice, team):
        space = json.loads(asker.cli("df", "--json").stdout)["owners"]["alice"]
        assert space["is_complete"]
        assert space["volumes"] >= 2 * (store / "rows/rows").stat().st_blocks * 512
    assert said(bob.cli("volume", "ls", "-q")) == []
    assert "quota of disk" in bob.cli("volume", "create").stderr

    (closed := team.path / "closed").mkdir(0o700)
    (closed / "file").touch()
    (store / "trap").symlink_to(closed)
    assert alice.cli(*RUN, "--rm", "-v", "trap:/x", image, "ls", "/x").stdout == ""
    said(alice.cli("rm", "-v", "job"))
    assert said(alice.cli("volume", "prune", "--all")) == ["rows", "trap"]
    assert (os.listdir(store), os.listdir(closed)) == ([".meta"], ["file"])


def test_a_member_with_a_single_id_gets_the_images_files(team):
    flags = ("--rm", "-u", "1200", "-v", "rows:/data", image_in(team.carol.path))
    script = "touch /data/new /state/new; cat /data/rows"
    assert said(team.carol.cli(*RUN, *flags, "sh", "-c", script)) == ["seed"]


def test_without_root_a_volume_is_filled_and_removed(tmp_path):
    site = UserSite(tmp_path)
    try:
        image, script = image_in(site.path), "stat -c %u /data/rows; touch /data/new"
        said_by = {
            name: said(
                site.cli(*RUN, "--rm", "-u", user, "-v", f"{name}:/data", image, "sh", "-c", script)
            )
            for name, user in (("roots", "0"), ("users", "1200"))
        }
        assert said_by == {"roots": ["1200"], "users": ["1200"]}
        assert len(json.loads(site.cli("volume", "ls", "--json").stdout)) == 2
        assert said(site.cli("volume", "rm", "roots", "users")) == ["roots", "users"]
        assert os.listdir(site.state_dir / "volumes") == [".meta"]
    finally:
        site.close()
