"""A stored layer, or an overlay's upper directory, becomes the right tar."""

import itertools
import json
import os
import random
import subprocess
import sys

import pytest

from asynccontainer.images.layers import recipe
from asynccontainer.images.layers.packing import Packer
from asynccontainer.images.layers.writer import write_layer
from tests.images.commit.scenario import entries
from tests.images.layers import trees
from tests.support.images import device, file, folder, opaque, symlink, tar, whiteout
from tests.support.needs import IS_ROOT

pytestmark = pytest.mark.skipif(not IS_ROOT, reason="needs root: its layers have owners")


def unpacked(pieces, root, recipe=None):
    root.mkdir()
    write_layer(pieces, str(root), 1 << 30, recipe)
    return root


@pytest.mark.parametrize("seed", range(10))
def test_a_recipe_gives_the_same_tar_however_it_arrived(tmp_path, seed):
    chance = random.Random(seed)
    sizes = (0, 1, 511, 512, 513, 600_000)
    members = [file(f"link/{n}", chance.randbytes(chance.choice(sizes))) for n in range(6)]
    members += [file("../x/./../up", "up"), file(".wh.full", "data"), file(".wh..wh.plnk/1", "x")]
    members += [device("null", 1, 3), whiteout("real/gone"), opaque("real"), folder("real")]
    chance.shuffle(members)
    whole = tar(folder("real"), symlink("link", "/real"), *members) + chance.randbytes(seed * 99)
    cuts = [0, *sorted(chance.sample(range(1, len(whole)), 40)), len(whole)]
    pieces = [whole[start:end] for start, end in itertools.pairwise(cuts)]
    root = unpacked(pieces, tmp_path / "root", tmp_path / "recipe")
    assert b"".join(recipe.replay(tmp_path / "recipe", root)) == whole
    assert recipe.tar_size(tmp_path / "recipe") == len(whole)


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_recipe_keeps_a_sparse_file_sparse(tmp_path, format):
    with (tmp_path / "sparse").open("wb") as sparse:
        for offset in (1 << 20, 5 << 20):
            os.pwrite(sparse.fileno(), b"data", offset)
    whole = subprocess.check_output(["tar", "-cS", f"--format={format}", "sparse"], cwd=tmp_path)
    root = unpacked([whole], tmp_path / "root", tmp_path / "recipe")
    assert b"".join(recipe.replay(tmp_path / "recipe", root)) == whole


def test_numbers_that_do_not_fit_a_header_are_kept(tmp_path):
    (tmp_path / "old").touch()
    os.chown(tmp_path / "old", 4_000_000_000, 3_000_000)
    os.utime(tmp_path / "old", (0, -86400))
    os.mknod(tmp_path / "disk", 0o60640, os.makedev(259, 70000))
    found = {name: header for name, (header, _) in entries(b"".join(Packer(tmp_path))).items()}
    assert (found["old"].uid, found["old"].gid) == (4_000_000_000, 3_000_000)
    assert found["old"].mtime == -86400
    assert (found["disk"].isblk(), found["disk"].devmajor, found["disk"].devminor) == (
        1,
        259,
        70000,
    )


def test_what_redirect_dir_and_metacopy_leave_below_is_packed_too(tmp_path):
    first = [
        file(name, name) for name in ("a/one", "a/two", "a/sub/x", "a/hid/x", "b/old", "f", "g")
    ]
    second = [whiteout("a/two"), opaque("a/hid"), file("a/three", "3", uid=7), file("c/d/e", "e")]
    for name, members in (("first", first), ("second", second)):
        unpacked([tar(*members)], tmp_path / name)
    for name in ("upper", "work", "merged"):
        (tmp_path / name).mkdir()

    def seen(options, changes):
        script = f"""mount -t overlay overlay -o {options} merged; cd merged; {changes}; "$@" ."""
        command = ["unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, trees.__file__]
        tree = json.loads(subprocess.check_output(command, cwd=tmp_path))
        return {path: facts | {"mtime": facts["mtime"] // 10**9} for path, facts in tree.items()}

    changes = """rm -r b; mv a b; chmod 600 b/one f; mv g b/sub/g; echo new > b/sub/new
    mv c/d b/d; rm -r c; mkdir c; mv b/d c/d; mv b/hid b/renamed; rm b/sub/x"""
    options = "lowerdir=second:first,upperdir=upper,workdir=work,redirect_dir=on,metacopy=on"
    expected = seen(options, changes)
    assert "trusted.overlay.redirect" in os.listxattr(tmp_path / "upper/b")
    assert "trusted.overlay.metacopy" in os.listxattr(tmp_path / "upper/f")
    below = [os.open(tmp_path / name, os.O_PATH) for name in ("second", "first")]
    unpacked(filter(None, Packer(tmp_path / "upper", below)), tmp_path / "third")
    for each in below:
        os.close(each)
    assert seen("lowerdir=third:second:first", "true") == expected
