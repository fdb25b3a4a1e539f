import os
import tarfile

import pytest

from asynccontainer.errors import Error
from tests.images.layers.trees import describe, snapshot
from tests.support.images import (
    device,
    fifo,
    file,
    folder,
    hard_link,
    layer,
    opaque,
    symlink,
    whiteout,
)


@pytest.fixture
def outside(stack):
    """A directory beside the layers', which must stay as it is."""
    path = stack.path / "outside"
    path.mkdir()
    (path / "secret").write_text("secret")
    before = describe(path), snapshot(path)
    descriptors = len(os.listdir("/proc/self/fd"))
    yield path
    assert (describe(path), snapshot(path)) == before
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def ways_out(outside):
    """Each is the entries that prepare it, and a path that would reach the directory."""
    return [
        ([], "../outside"),
        ([], "a/../../outside"),
        ([], str(outside)),
        ([], f"/{outside}"),
        ([symlink("l", outside)], "l"),
        ([symlink("l", "../outside")], "l"),
        ([symlink("up", ".."), symlink("l", "up/outside")], "l"),
        ([symlink("d/l", "missing/../../../outside")], "d/l"),
        ([symlink("l", f"/proc/self/root{outside}")], "l"),
        ([symlink("l", outside), hard_link("h", "l")], "h"),
    ]


def test_every_path_resolves_inside_the_layer(stack, outside):
    for before, path in ways_out(outside):
        root = stack.unpack(layer(*before, file(f"{path}/secret", "mine", uid=5)))
        assert [each["owner"] for each in snapshot(root).values()].count([5, 0]) == 1
        for attack in (
            whiteout(f"{path}/secret"),
            opaque(path),
            folder(f"{path}/secret", 0o777),
            folder(f"{path}/.", 0o777, uid=5),
            symlink(f"{path}/secret", "x"),
            fifo(f"{path}/new/pipe"),
        ):
            stack.unpack(layer(*before, attack))


def test_a_hard_link_reaches_nothing_outside(stack, outside):
    for before, path in ways_out(outside):
        with pytest.raises(Error, match="'stolen' is a hard link"):
            stack.unpack(layer(*before, hard_link("stolen", f"{path}/secret")))


def test_a_symlink_in_the_last_name_is_never_followed(stack, outside):
    changes = {"uid": 5, "mtime": 5, "xattrs": {"user.a": b"b"}}
    for target in (outside, outside / "secret"):
        link = symlink("l", target, **changes)
        for later in (file("l", "mine", **changes), folder("l", **changes), fifo("l", **changes)):
            assert not (stack.unpack(layer(link, later)) / "l").is_symlink()
        assert (stack.unpack(layer(link, hard_link("h", "l", **changes))) / "h").is_symlink()
        assert (stack.unpack(layer(link, whiteout("l"))) / "l").is_symlink()
        assert (stack.unpack(layer(symlink("d/l", target), file("d"))) / "d").is_file()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([file(".wh...")], "names no file"),
        ([file("d/.wh..")], "names no file"),
        ([file("d/.wh.")], "names no file"),
        ([symlink(".", "/")], "would replace the root"),
        ([file("..")], "would replace the root"),
        ([symlink("a", "b"), symlink("b", "a"), file("a/f")], "levels of symbolic links"),
        ([symlink("a", "new/../a"), file("a/f")], "levels of symbolic links"),
        ([fifo("p"), file("p/f")], "Not a directory"),
        ([file("\x1b[2J" + "n" * 300)], r"'\\x1b\[2Jn+'\.\.\.: File name too long"),
    ],
)
def test_an_impossible_entry_is_refused(stack, outside, entries, message):
    with pytest.raises(Error, match=message):
        stack.unpack(layer(*entries))


def test_the_root_entry_changes_nothing(stack):
    root = stack.unpack(layer(folder("./", 0o777, uid=5), folder("..", 0o777, uid=5)))
    for path in (root, stack.path):
        assert (describe(path)["mode"], describe(path)["owner"]) == ("drwx------", [0, 0])


def test_a_deep_tree_can_be_made_and_replaced(stack):
    assert (stack.unpack(layer(file("d/" * 1500 + "f"), file("d"))) / "d").is_file()


def test_devices_are_left_out(stack):
    nodes = device("null", 1, 3), device("disk", 7, 0, tarfile.BLKTYPE), device("kept", 0, 0)
    assert stack.merged(layer(file("kept")), layer(*nodes)).keys() == {"kept"}


def test_attributes_that_speak_to_the_host_are_dropped(stack):
    xattrs = {
        f"{space}.{name}": value
        for space in ("trusted.overlay", "user.overlay", "trusted.overlay.overlay")
        for name, value in {"opaque": b"y", "redirect": b"/private", "metacopy": b""}.items()
    } | {"trusted.other": b"x", "security.ima": b"x", "user.kept": b"x"}
    upper = layer(folder("d", xattrs=xattrs), file("f", xattrs=xattrs))
    for facts in snapshot(stack.unpack(upper)).values():
        assert facts["xattrs"].keys() == {"user.kept"}
    tree = stack.merged(layer(file("d/old"), file("private/key")), upper)
    assert {path for path in tree if path.startswith("d/")} == {"d/old"}
