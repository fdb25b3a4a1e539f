"""Real programs from Debian's packages, in images that are built over one Debian root."""

import os
from pathlib import Path

import pytest

from asynccontainer.linux.paths import remove_tree
from tests.support.images import Layer, write_image

PROGRAMS_ROOT = os.environ.get("PROGRAMS_ROOT")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.fixture(scope="session")
def debian_image(tmp_path_factory):
    """Builds an image of the Makefile's PROGRAMS: `debian_image("tag", *layers, User="app")`."""
    if not PROGRAMS_ROOT:
        pytest.skip("`make test-programs` runs these")
    layout = tmp_path_factory.mktemp("programs")
    root = Layer.of(Path(PROGRAMS_ROOT).read_bytes(), "plain")

    def build(tag, *layers, **config):
        config = {"Env": [f"PATH={PATH}"]} | config
        return write_image(layout, root, *layers, tag=tag, **config).reference

    yield build
    remove_tree(layout)
