"""Members start and pause their own containers, and nobody else's."""

import json

from tests.gpu.loading import glibc_image, library
from tests.support.driver import make_driver
from tests.support.images import file, layer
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


def test_a_start_keeps_what_ldconfig_found_over_an_image_and_over_a_rootfs(team):
    alice, driver = team.alice, make_driver(team.path / "driver")
    installed = layer(file("opt/libinstalled.so.1", library(team.path, "libinstalled.so.1")))
    image = glibc_image(team.path, installed)
    team.serve("", "--nvidia-driver-root", driver.root)

    def cli(*arguments, **options):
        done = alice.cli(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    cli("create", "--name", "source", "--network", "none", image, "true")
    (alice.path / "root").mkdir()
    alice.give(alice.path)
    for directory in ("bin", "sbin", "etc", "opt"):
        cli("cp", f"source:/{directory}", "root")
    script = "ldconfig -p | grep /opt/ || { echo /opt >> /etc/ld.so.conf; ldconfig -X; }"
    resources = {"gpus": 1, "disk": "16M"}
    for name, root in {"image": image, "rootfs": str(alice.path / "root")}.items():
        spec = sh(script, name=name, network="none", resources=resources, **{name: root})
        assert cli("launch", "-", input=json.dumps(spec)) == ""
        assert "=> /opt/libinstalled.so.1" in cli("start", "-a", name)
