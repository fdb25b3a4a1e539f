from asynccontainer.isolators.cgroups.view import build_view
from asynccontainer.linux.cgroups import Hierarchy, parse_hierarchies


def mount(root, top, kind, options):
    return f"40 30 0:33 {root} {top} rw,nosuid shared:9 - {kind} {kind} rw,{options}\n"


def test_controllers_that_share_a_hierarchy_are_found_and_shown_by_each_name():
    mounts = mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup", "cpu,cpuacct")
    (found,) = parse_hierarchies(mounts, "4:memory:/\n3:cpu,cpuacct:/job:1\n0::/\n")
    assert found.own == "/sys/fs/cgroup/cpu,cpuacct/job:1"
    _, links = build_view({found: found.own})
    assert links == {"/sys/fs/cgroup/cpu": "cpu,cpuacct", "/sys/fs/cgroup/cpuacct": "cpu,cpuacct"}


def test_a_mount_of_a_subtree_is_understood():
    mounts = mount("/outer/a\\040b", "/cg", "cgroup2", "nsdelegate")
    assert parse_hierarchies(mounts, "0::/outer/a b/c\n") == [
        Hierarchy(2, frozenset(), "/cg", "/cg/c")
    ]
    assert parse_hierarchies(mounts, "0::/outer/a bc\n")[0].own is None


def test_a_cgroup_outside_the_namespace_has_no_directory():
    mounts = mount("/", "/cg", "cgroup2", "nsdelegate")
    assert parse_hierarchies(mounts, "0::/../other\n")[0].own is None
