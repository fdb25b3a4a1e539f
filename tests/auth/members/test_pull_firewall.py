"""The host's firewall rules for a member bind the pulls and fetches that it asks for."""

import ctypes
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.images.store.paced import PacedRegistry
from tests.isolators.network.world import Machine
from tests.support.registry import require
from tests.support.site import sh

_CLONE_NEWNET = 0x40000000


@pytest.fixture
def machine(team, monkeypatch):
    """A network namespace with loopback alone, in which the team's processes run."""
    require("ip", "nft")
    with closing(Machine()) as machine:
        inside = team.inside
        with monkeypatch.context() as patch:
            patch.setattr(team, "inside", lambda *command: machine.command(*inside(*command)))
            yield machine


@pytest.fixture
def registry(machine, tmp_path):
    def start():
        with open(f"/proc/{machine.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return PacedRegistry(tmp_path / "registry")

    with ThreadPoolExecutor(1) as thread, closing(thread.submit(start).result()) as registry:
        yield registry


@pytest.mark.parametrize("match", ["skuid", "skgid"])
def test_an_owner_rule_keeps_a_member_from_a_server(team, machine, registry, match):
    alice, bob = team.alice, team.bob
    image = registry.publish("v")
    machine.run(
        "nft add table inet own\n"
        "nft add chain inet own out '{ type filter hook output priority 0; }'\n"
        f"nft add rule inet own out meta {match} {bob.uid} meta l4proto tcp reject with tcp reset"
    )
    team.serve()
    port = registry.address.partition(":")[2]
    fetch = json.dumps(sh(":", sandbox="/box", fetch=[f"http://{registry.address}/v"]))
    for done in (
        bob.cli("pull", image),
        bob.cli("pull", f"localhost:{port}/app:v"),
        bob.cli("launch", "--rm", "-", input=fetch),
    ):
        assert done.returncode
        assert "Connection refused" in done.stderr
    assert registry.requests == []
    for done in (alice.cli("pull", image), alice.cli("launch", "--rm", "-", input=fetch)):
        assert done.returncode == 0, done.stderr


def test_an_owner_rule_binds_a_members_credential_helper(team, machine, registry):
    alice = team.alice
    registry.credentials = "Basic YTpi"
    helper = alice.path / "docker-credential-far"
    with closing(machine.socket()) as vault:
        vault.bind(("127.0.0.1", 0))
        vault.listen()
        port = vault.getsockname()[1]
        answer = json.dumps({"Username": "a", "Secret": "b"})
        helper.write_text(
            f"#!{shutil.which('bash')}\n: </dev/tcp/127.0.0.1/{port} && echo '{answer}'\n"
        )
        helper.chmod(0o755)
        (alice.path / "config.json").write_text('{"credsStore": "far"}')
        alice.give(alice.path)
        own = {"DOCKER_CONFIG": str(alice.path), "PATH": f"{alice.path}:{alice.env['PATH']}"}
        image = registry.publish("v")
        team.serve()
        assert alice.cli("pull", image, env=alice.env | own).returncode == 0
        machine.run(
            "nft add table inet own\n"
            "nft add chain inet own out '{ type filter hook output priority 0; }'\n"
            f"nft add rule inet own out meta skuid {alice.uid} tcp dport {port} reject"
        )
        assert "failed with status 1" in alice.cli("pull", image, env=alice.env | own).stderr
