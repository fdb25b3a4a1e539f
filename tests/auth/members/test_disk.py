"""The quota `disk`, members' capped containers, and whose figures `df` shows."""

import json

from tests.engine.test_disk import FILL, MIB, loop_devices, succeeded
from tests.support.images import busybox_image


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
