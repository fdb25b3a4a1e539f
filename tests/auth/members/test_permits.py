"""What a member's spec may not have."""

import json
import subprocess
import sys
import typing
from functools import partial

import msgspec
import pytest

from asynccontainer.auth import permissions
from asynccontainer.auth.principal import ROOT, Member, find_member
from asynccontainer.auth.quotas import Quota
from asynccontainer.errors import SpecError
from asynccontainer.gpu.driver.layered_root import LayeredRoot
from asynccontainer.isolators.privileges import programs
from asynccontainer.isolators.privileges.default_filter import default_filter
from asynccontainer.isolators.privileges.filters import action_for, compile_filter
from asynccontainer.isolators.privileges.profile import load_members_profile, load_profile
from asynccontainer.spec import Spec, parse_spec
from asynccontainer.spec.execs import ExecRequest
from tests.support.needs import IS_ROOT

CLONE_NEWUSER = 0x1000_0000


def check(spec, **quota):
    member = Member(name="ann", uid=7, gid=7, groups=(), uids=(), gids=())
    permissions.check(member, spec, Quota(**quota))


def structs_in(hint):
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        yield hint
        for inner in typing.get_type_hints(hint).values():
            yield from structs_in(inner)
    for inner in typing.get_args(hint):
        yield from structs_in(inner)


def profile(*further):
    """The calls that the default allows whatever their arguments, less mkdir, and some more."""
    rules = default_filter(frozenset()).rules
    plain = [r.names for r in rules if r.action == programs.ALLOW and not r.conditions]
    names = {name for each in plain for name in each} - {"mkdir", "mkdirat"}
    entry = {"names": [*names, "clone", "ioctl", *further], "action": "SCMP_ACT_ALLOW"}
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [entry]})


def test_every_field_is_classed():
    found = {each: set(each.__struct_fields__) for each in structs_in(Spec | ExecRequest)}
    assert found == {each: set(rules) for each, rules in permissions.CLASSES.items()}


def test_an_unclassed_field_is_refused_when_it_is_set(monkeypatch):
    spec = partial(Spec, command=("true",))
    monkeypatch.delitem(permissions.CLASSES[Spec], "labels")
    check(spec())
    with pytest.raises(SpecError, match=r"^labels: .* for root alone"):
        check(spec(labels={"a": "b"}))
    with pytest.raises(SpecError, match=r'^containerizer: .*"docker" is for root alone'):
        check(spec(containerizer="docker"))


@pytest.mark.parametrize(
    ("fields", "place", "key", "too_little", "enough"),
    [
        ({"devices": ["/dev/zero"]}, "devices", "devices", ("/dev/z",), ("/dev/zero",)),
        (
            {"capabilities": {"add": ["all"]}},
            "capabilities.add",
            "capabilities",
            ("BPF",),
            ("ALL",),
        ),
        (
            {"capabilities": {"add": ["bpf", "kill"]}},
            "capabilities.add",
            "capabilities",
            (),
            ("BPF",),
        ),
        ({"seccomp": "Unconfined"}, "seccomp", "unconfined", False, True),
        ({"rlimits": {"rtprio": [0, 2]}}, "rlimits", "rlimits", {"rtprio": 1}, {"rtprio": 2}),
        (
            {"rlimits": {"ofile": -1, "stack": -1}},
            "rlimits",
            "rlimits",
            {},
            {"nofile": "unlimited"},
        ),
        ({"ports": ["1024:80", "1023:80"]}, "ports[1].host", "low_ports", False, True),
        ({"ports": ["0.0.0.0::80"]}, "ports[0].address", "host_network", False, True),
        ({"allow": ["link-local"]}, "allow", "host_network", False, True),
        ({"network": "host"}, "network", "host_network", False, True),
        ({"ipc": "host"}, "ipc", "host_ipc", False, True),
        ({"isolators": {"scratch": {}}}, "isolators", "isolators", ("other",), ("scratch",)),
        (
            {"resources": {"gpus": {"share": 0.5, "mps": True}}},
            "resources.gpus.mps",
            "mps",
            False,
            True,
        ),
    ],
)
def test_a_refusal_names_the_field_and_the_key_that_lifts_it(
    fields, place, key, too_little, enough
):
    spec = parse_spec({"command": ["true"], "network": "bridge", **fields})
    with pytest.raises(SpecError) as refusal:
        check(spec, **{key: too_little})
    (line,) = str(refusal.value).splitlines()
    assert line.startswith(f"{place}: ")
    assert f"`{key}`" in line
    check(spec, **{key: enough})


def test_the_agent_refuses_by_each_members_own_quota(team):
    team.serve("[quotas.users.bob]\nunconfined = true\n")

    def launch(person, script, **fields):
        spec = person.path / "spec.json"
        spec.write_text(json.dumps({"command": ["sh", "-c", script], **fields}))
        return person.cli("launch", str(person.give(spec)))

    refused = launch(team.alice, "true", seccomp="unconfined", devices=["/dev/zero"]).stderr
    assert "`unconfined`" in refused
    assert "`devices`" in refused
    refused = launch(team.alice, "true", containerizer="docker", image="busy").stderr
    assert '"docker" is for root alone' in refused
    for person in team.alice, team.bob:
        (person.path / "lax").write_text(profile("keyctl"))
        (person.path / "strict").write_text(profile())
        (person.path / "roots").write_text('{"a secret": 1}')
        (person.path / "roots").chmod(0o600)
    assert "the default forbids: keyctl" in launch(team.alice, "true", seccomp="lax").stderr
    assert "Permission denied" in launch(team.alice, "true", seccomp="roots").stderr
    assert json.loads(team.cli("ps", "-a", "--json").stdout) == []
    assert launch(team.alice, "mkdir /tmp/a || echo no", seccomp="strict").stdout == "no\n"
    assert launch(team.bob, "echo ran", seccomp="lax").stdout == "ran\n"


@pytest.mark.skipif(not IS_ROOT, reason="needs root: it sets a thread's groups")
async def test_a_profile_cannot_be_laxer_in_its_arguments_either(tmp_path):
    path = tmp_path / "profile"
    path.write_text(profile())
    default, none = compile_filter(default_filter(frozenset())), frozenset()
    assert action_for(load_profile(str(path), none), "clone", CLONE_NEWUSER) == programs.ALLOW
    member = find_member(0, 0, [])
    with path.open() as file, pytest.raises(SpecError, match="cannot use"):
        await load_members_profile(f"/proc/self/fd/{file.fileno()}", none, member, default)
    bound = await load_members_profile(str(path), none, member, default)
    assert action_for(bound, "clone", CLONE_NEWUSER) != programs.ALLOW
    assert action_for(bound, "mkdirat") != programs.ALLOW
    assert action_for(bound, "clone", 17) == programs.ALLOW


def test_the_driver_is_fitted_only_to_what_the_member_can_read(team):
    script = """
import sys
from asynccontainer.gpu.driver.layered_root import LayeredRoot
from asynccontainer.auth.principal import find_member
alice, bob = (find_member(int(uid), int(uid), []) for uid in sys.argv[2:])
print([LayeredRoot([sys.argv[1]], alice).read(name, 99) for name in ("/open", "/closed")])
LayeredRoot([sys.argv[1]], bob)
"""
    (root := team.alice.path / "root").mkdir()
    for name, mode in ("open", 0o644), ("closed", 0o600):
        (root / name).write_text(name)
        (root / name).chmod(mode)
    assert LayeredRoot([str(root)], ROOT).read("/closed", 99) == b"closed"
    command = team.inside(
        sys.executable, "-c", script, root, str(team.alice.uid), str(team.bob.uid)
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "[b'open', None]\n"
    assert "PermissionError" in done.stderr
