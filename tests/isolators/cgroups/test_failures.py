"""Which failures of cgroups are the host's, so that a container waits, and which are final."""

import errno

import pytest

from asynccontainer.errors import Error, HostError
from asynccontainer.isolators.cgroups.isolator import explained


@pytest.mark.parametrize(
    ("number", "name", "kind"),
    [
        (errno.ENOMEM, "child", HostError),
        (errno.EAGAIN, "child", HostError),  # The parent's cgroup.max.descendants.
        (errno.EBUSY, "cgroup.subtree_control", HostError),
        (errno.ENOENT, "removed/pids.max", HostError),
        (errno.ENOENT, "cpu.max", Error),  # A kernel without CFS bandwidth control.
        (errno.EINVAL, "cpu.max", Error),
    ],
)
def test_only_a_failure_that_may_pass_is_the_hosts(tmp_path, number, name, kind):
    with pytest.raises(Error, match=name) as raised, explained("limit it"):
        raise OSError(number, "failed", f"{tmp_path}/{name}")
    assert raised.type is kind
