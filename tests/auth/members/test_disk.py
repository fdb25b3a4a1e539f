"""The quota `disk`, members' capped containers, and whose figures `df` shows."""

import json

from tests.engine.test_disk import FILL, MIB, loop_devices, succeeded
from tests.support.images import busybox_image, file, folder, layer


def test_a_member_cannot_outgrow_the_quota_through_layer_sandbox_or_log(team):
    alice, bob = team.alice, team.bob
    image = busybox_image(team.path / "layout").reference
    (alice.path / "small").write_bytes(b"fetched\n")
    (alice.path / "large").write_bytes(b"x" * 7 * MIB)
    team.serve('[quotas.users.alice]\ndisk = "30M"')
    run = ("run", "--network", "none")

    script = f"cat /box/small; head -c 3000000 /dev/zero > /box/data; {FILL}"
    flags = ("--name", "box", "--sandbox", "/box", "--fetch", "small")
    fetched, written = succeeded(alice.cli(*run, *flags, image, "sh", "-c", script)).split()
    assert fetched == "fetched"
    assert 2 * MIB < int(written) < 5 * MIB
    spec = json.loads(succeeded(alice.cli("inspect", "--spec", "box")))
    assert (spec["resources"]["disk"], spec["log_limit"]) == (8 * MIB, 4 * MIB)
    succeeded(alice.cli("cp", "box:/box/data", "data"))
    assert (alice.path / "data").stat().st_size == 3000000
    assert "fetched" in succeeded(alice.cli("start", "-a", "box"))

    too_large = alice.cli(*run, "--rm", "--sandbox", "/box", "--fetch", "large", image, "true")
    assert "resources.disk" in too_large.stderr
    assert "never fit" in alice.cli(*run, "--log-opt", "max-size=1g", image, "true").stderr
    larger = (*run, "--storage-opt", "size=20m", image, "true")
    assert "alice's quota (disk = 30" in alice.cli(*larger).stderr

    succeeded(bob.cli(*run, "-v", "data:/data", image, "sh", "-c", "seq 300000 > /data/x"))
    own = json.loads(succeeded(alice.cli("df", "--json")))
    assert list(own["owners"]) == ["alice"]
    assert (own["owners"]["alice"]["quota_used"], own["total"]["volumes"]) == (12 * MIB, 0)
    everybody = json.loads(succeeded(team.cli("df", "--json")))
    assert everybody["owners"]["alice"] == own["owners"]["alice"]
    assert everybody["owners"]["bob"]["volumes"] // MIB == 1
    assert everybody["total"]["images"] == own["total"]["images"] > 0

    succeeded(alice.cli("rm", "box"))
    succeeded(alice.cli(*larger))
    succeeded(team.cli("agent", "stop"))
    assert loop_devices(team.path) == []


def test_an_images_volume_stays_writable_and_capped_in_a_read_only_container(team):
    alice = team.alice
    data = layer(folder("data", 0o700, uid=1000), file("data/seed", "seed\n", uid=1000))
    image = busybox_image(team.path / "layout", data, Volumes={"/data": {}, "/new": {}}).reference
    (alice.path / "note").write_text("note\n")
    team.serve('[quotas.users.alice]\ndisk = "30M"')
    script = "cat /data/*; ! touch /home/app/x && ! fallocate -l 9M /data/x"
    script += " && echo again > /data/x"
    flags = ("--name", "box", "--network", "none", "--read-only", "-u", "1000")
    assert succeeded(alice.cli("run", *flags, image, "sh", "-c", script)) == "seed\n"
    succeeded(alice.cli("cp", "note", "box:/data/note"))
    assert succeeded(alice.cli("start", "-a", "box")) == "note\nseed\nagain\n"
    assert succeeded(alice.cli("volume", "ls", "-q")) == ""
