"""An ordinary user's default state directory. A ramfs plays the network file system."""

import os
import subprocess
import sys

import pytest

from asynccontainer import SettingsError
from asynccontainer.client.state_directory import StateDirectory
from tests.support.users import Account

pytestmark = pytest.mark.needs_root("it mounts a home, and plays two users")

PROGRAM = "from asynccontainer.settings.sources import state_dir; print(state_dir({}))"


@pytest.fixture
def account(tmp_path):
    with Account(tmp_path / "account") as account:
        yield account


def as_root(account, *command):
    enter, mounts, *_ = account.command()
    subprocess.run([enter, mounts, *command], check=True)


def default(account, **variables):
    words = [f"{name}={value}" for name, value in variables.items()]
    done = account.run("env", *words, sys.executable, "-c", PROGRAM, capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.strip()


def test_a_home_that_is_not_local_gives_way_to_local_storage(account):
    assert default(account).startswith(f"{account.home}/.local/state/asynccontainer/")
    remote = f"{account.home}/far away"
    as_root(account, "mkdir", remote)
    as_root(account, "mount", "-n", "-t", "ramfs", "none", remote)
    account.run("ln", "-s", remote, f"{account.home}/.local", check=True)
    assert default(account) == f"/var/tmp/asynccontainer-{account.uid}"
    found = account.outside(default(account)).stat()
    assert (found.st_uid, found.st_mode & 0o777) == (account.uid, 0o700)
    assert default(account, XDG_STATE_HOME=f"{remote}s").startswith(f"{remote}s/")


def test_the_place_stays_whichever_names_others_take_or_give_up(account):
    as_root(account, "mount", "-n", "-t", "ramfs", "none", "/home")
    first = account.outside(f"/var/tmp/asynccontainer-{account.uid}")
    first.mkdir(0o777)
    link = first.with_name(f"{first.name}.1")
    link.symlink_to(f"/run/user/{account.uid}")
    for planted in (first, link):
        os.lchown(planted, account.uid + 1, 0)
    assert default(account) == f"/var/tmp/{first.name}.2"
    first.rmdir()
    link.unlink()
    assert default(account) == f"/var/tmp/{first.name}.2"


def test_another_users_link_is_no_state_directory(tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "state").symlink_to("ours")
    os.lchown(tmp_path / "state", 40001, 0)
    with pytest.raises(SettingsError, match="a link that another user made"):
        StateDirectory(str(tmp_path / "state")).open_gate()
    assert os.listdir(tmp_path / "ours") == []


def test_a_named_volume_lies_in_the_home_even_if_the_state_cannot(account):
    remote = f"{account.home}/.local"
    as_root(account, "mkdir", "-p", remote)
    as_root(account, "mount", "-n", "-t", "ramfs", "-o", "mode=777", "none", remote)
    in_state, in_home = f"{default(account)}/volumes", f"{remote}/state/asynccontainer"
    account.run("mkdir", "-p", f"{in_state}/old", check=True)
    program = """if True:
        import os, pathlib
        from asynccontainer.auth.principal import ROOT
        from asynccontainer.engine.volumes.places import named_stores, store_for
        stores = named_stores(ROOT, os.environ, pathlib.Path("/state/of/a/batch/step"))
        print(*(store_for(name, stores) for name in ("new", "old")))
    """
    done = account.run(sys.executable, "-c", program, capture_output=True, text=True, check=True)
    new, old = done.stdout.split()
    assert (new, old) == (f"{in_home}/{os.uname().nodename}/volumes", in_state)
    assert account.run("test", "-d", new).returncode == 0
