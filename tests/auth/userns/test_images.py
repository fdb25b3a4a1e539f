from tests.auth.userns.helpers import lines, owners
from tests.cli.helpers import ask
from tests.support.images import (
    busybox_image,
    device,
    file,
    folder,
    hard_link,
    layer,
    opaque,
    whiteout,
)
from tests.support.registry import Registry
from tests.support.site import sh

OWNED = layer(
    folder("srv", 0o700, uid=1000, gid=50),
    file("srv/data", "data\n", mode=0o600, uid=1000, gid=50),
    hard_link("srv/link", "srv/data", mode=0o600, uid=1000, gid=50),
    folder("sealed", 0o000),
    file("sealed/shadow", "shadow\n", mode=0o000),
    device("srv/null", 1, 3),
)


def test_owners_are_kept_where_there_are_ids_for_them_and_modes_always(site):
    image = busybox_image(site.path / "layout", OWNED)
    script = "stat -c '%u:%g %a' /srv/link /sealed/shadow; cat /srv/data /sealed/shadow"
    owner = "1000:50" if site.account.subordinate_ids else "0:0"
    seen = lines(site, sh(script, image=image.reference))
    assert seen == [f"{owner} 600", "0:0 0", "data", "shadow"]


def test_whiteouts_hide_and_a_container_can_replace_the_images_directories(site):
    first = layer(*(file(name) for name in ("d/gone", "d/kept", "e/old", "f/old", "g/old")))
    second = layer(whiteout("d/gone"), opaque("e"), file("e/new"), whiteout("f"))
    image = busybox_image(site.path / "layout", first, second)
    script = "rm -r /g; mkdir /g; touch /g/made; echo /[d-g]/ /[d-g]/*"
    assert lines(site, sh(script, image=image.reference)) == ["/d/ /e/ /g/ /d/kept /e/new /g/made"]


def test_the_images_user_can_write_to_its_home_with_or_without_a_volume(site):
    image = busybox_image(site.path / "layout", OWNED, User="app")
    volume = site.account.give(site.path / "volume")
    script = "id -un; cat /srv/data; touch ~/file /tmp/file; echo more >> /srv/data"
    assert lines(site, sh(script, image=image.reference)) == ["app", "data"]
    script = "id -un; touch ~/file /tmp/file /v/file"
    assert lines(site, sh(script, image=image.reference, volumes=[f"{volume}:/v"])) == ["app"]
    assert owners(volume) == {site.account.uid}


def test_an_image_is_pulled_from_a_registry_and_removed_whole(site, tmp_path):
    image = busybox_image(tmp_path / "layout", OWNED)
    with Registry(tmp_path / "registry") as registry:
        name = registry.push(image.path, "team/app:v1")
        pulled = ask(site, "pull", name)
    assert lines(site, sh("cat /srv/data", image=name)) == ["data"]
    assert ask(site, "rmi", pulled["id"])["freed"] > 0
    assert ask(site, "images") == []
    assert owners(site.state_dir) == {site.account.uid}
    assert not [*site.state_dir.rglob("sealed")]
