"""Telling systemd's mere placement from somebody's limit."""

import pytest

from asynccontainer.isolators.cgroups.units import find_placement, first_limit
from asynccontainer.linux.cgroups import Hierarchy

USER = "/user.slice/user-1000.slice"
TERMINAL = f"{USER}/user@1000.service/app.slice/tmux.scope"


def origin(uid, v2, **v1):
    hierarchies = [Hierarchy(2, frozenset(), "/cg", f"/cg{v2}")]
    hierarchies += [Hierarchy(1, frozenset([n]), f"/{n}", f"/{n}{path}") for n, path in v1.items()]
    return find_placement(hierarchies, uid)


@pytest.mark.parametrize(
    ("uid", "path", "slice", "left"),
    [
        (0, "/system.slice/a.service", "system.slice", ["a.service"]),
        (0, "/init.scope", "-.slice", ["init.scope"]),
        (0, f"{USER}/session-3.scope", "user-1000.slice", ["session-3.scope"]),
        (0, TERMINAL, "user-1000.slice", ["user@1000.service", "app.slice", "tmux.scope"]),
        (1000, TERMINAL, "app.slice", ["tmux.scope"]),
        (1000, f"{USER}/session-3.scope", None, ["session-3.scope"]),
        (1000, "/system.slice/a.service", None, ["system.slice", "a.service"]),
        (1001, f"{USER}/session-3.scope", None, ["user-1000.slice", "session-3.scope"]),
    ],
)
def test_a_scope_stays_in_as_many_slices_as_it_can(uid, path, slice, left):
    found = origin(uid, path)
    assert found.unit == path.rpartition("/")[2]
    assert found.slice == slice
    assert [directory.rpartition("/")[2] for directory in found.left] == left


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/docker/0123",
        "/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
        "/kubepods.slice/cri-containerd-0123.scope/init.scope",
        f"{USER}/user@1000.service/app.slice/runner.service/job",
    ],
)
def test_a_cgroup_that_is_no_units_own_is_never_left(path):
    assert origin(0, path) is None


def test_on_v1_every_hierarchy_must_agree_with_systemd():
    unit = "/system.slice/slurmd.service"
    assert origin(0, unit, memory="/slurm/uid_1000/job_7") is None
    assert origin(0, unit, memory="/slurm/uid_1000/job_7/step_0/task_0") is None
    assert origin(0, unit, memory=unit, cpu="/system.slice", cpuset="").left == [
        f"/cg{unit}",
        f"/memory{unit}",
    ]


@pytest.mark.parametrize(
    ("name", "unlimited", "limited"),
    [
        ("memory.max", "max", "1073741824"),
        ("memory.limit_in_bytes", "9223372036854771712", "1073741824"),
        ("cpu.max", "max 100000", "50000 100000"),
        ("cpu.cfs_quota_us", "-1", "50000"),
        ("cpuset.cpus", "", "0-3"),
    ],
)
def test_a_limit_is_found(tmp_path, name, unlimited, limited):
    (tmp_path / name).write_text(f"{unlimited}\n")
    assert first_limit([str(tmp_path)]) is None
    (tmp_path / name).write_text(f"{limited}\n")
    assert first_limit([str(tmp_path)]) == str(tmp_path / name)
