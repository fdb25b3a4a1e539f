import pytest

from tests.auth.userns.helpers import detach
from tests.support.site import sh


@pytest.mark.parametrize("user", ["0:0", "1000:50"])
def test_an_exec_has_the_containers_user_or_the_one_it_names(site, user):
    volume = site.account.give(site.path / "volume")
    box = detach(site, sh("exec sleep 600", user=user, volumes=[f"{volume}:/v"]))["id"]
    script = ("sh", "-c", "echo $(id -u):$(id -g)")
    assert site.cli("exec", box, *script).stdout == f"{user}\n"
    assert site.cli("exec", "-u", "7:8", box, *script).stdout == "7:8\n"
    assert site.cli("exec", box, "touch", "/v/made").returncode == 0
    assert (volume / "made").stat().st_uid == site.account.uid
