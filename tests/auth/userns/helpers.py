import os

import pytest

from tests.cli.helpers import ask

with_subordinate_ids = pytest.mark.parametrize("site", ["subordinate"], indirect=True)
with_a_single_id = pytest.mark.parametrize("site", ["single"], indirect=True)


def attempt(site, spec):
    return site.cli("launch", "--rm", site.spec_file(spec))


def lines(site, spec):
    done = attempt(site, spec)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def detach(site, spec):
    return ask(site, "launch", "-d", site.spec_file(spec))


def owners(folder):
    """The uid of everything beneath it."""
    walk = os.walk(folder)
    return {os.lstat(f"{top}/{name}").st_uid for top, a, b in walk for name in a + b}
