import os
import stat
import struct
import tarfile

import pytest

from asynccontainer.errors import Error
from tests.support.images import (
    MTIME,
    Layer,
    busybox_image,
    fifo,
    file,
    folder,
    hard_link,
    layer,
    opaque,
    symlink,
    tar,
    whiteout,
)
from tests.support.site import run, sh

# cap_net_raw+ep, and an ACL that lets user 1234 read.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
ACL = struct.pack(
    "<I" + "HHi" * 5, 2, *(1, 6, -1), *(2, 4, 1234), *(4, 4, -1), *(0x10, 4, -1), *(0x20, 4, -1)
)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("marker", [opaque, whiteout])
def test_a_marker_hides_only_what_is_below_in_either_order(stack, marker, order):
    upper = layer(*[file("d/new"), marker("d")][::order])
    assert stack.merged(layer(file("d/old")), upper).keys() == {"d", "d/new"}


def test_a_whiteout_with_nothing_below_is_not_listed(stack):
    upper = layer(whiteout("alone/x"), opaque("d"), whiteout("d/old"), whiteout("top"))
    assert stack.merged(layer(file("d/old")), upper).keys() == {"alone", "d"}


@pytest.mark.parametrize("replacement", [symlink("d", "lib"), file("d"), whiteout("d")])
def test_markers_beneath_a_replaced_directory_change_nothing(stack, replacement):
    lower = layer(file("d/sub/f"), file("lib/sub/f"))
    markers = whiteout("d/sub"), whiteout("d/sub/f"), opaque("d")
    tree = stack.merged(lower, layer(folder("lib"), replacement, *markers))
    assert tree.keys() - {"d"} == {"lib", "lib/sub", "lib/sub/f"}
    assert ("d" in tree) == (replacement[0].name == "d")


def test_what_aufs_left_is_dropped(stack):
    leftovers = layer(file(".wh..wh.aufs"), folder(".wh..wh.plnk"), file(".wh..wh.plnk/1.2"))
    assert os.listdir(stack.unpack(leftovers)) == []


def test_a_hard_link_outlives_its_deleted_original(stack):
    with stack.mounted(layer(file("x", "data"), hard_link("y", "x")), layer(whiteout("x"))) as root:
        assert os.listdir(root) == ["y"]
        assert (root / "y").read_text() == "data"


@pytest.mark.parametrize("before", [[], [whiteout("x")], [folder("x")]])
def test_a_hard_link_to_another_layer_is_refused_by_name(stack, before):
    with pytest.raises(Error, match="'z' is a hard link to 'x', which is not a file of the same"):
        stack.merged(layer(file("x", "data")), layer(*before, hard_link("z", "x")))


def test_hard_links_share_a_file_until_one_is_replaced(stack):
    links = (hard_link("d/b", "./a"), hard_link("c", "/d/b"), hard_link("c", "c"))
    root = stack.unpack(layer(file("a", "old", mode=0o4711), *links, file("a", "new")))
    assert (root / "c").samefile(root / "d/b")
    assert stat.S_IMODE((root / "c").stat().st_mode) == 0o4711
    assert [(root / name).read_text() for name in "ac"] == ["new", "old"]


def test_a_symlink_replaces_a_full_directory(stack):
    full, link = file("d/sub/f"), symlink("d", "elsewhere")
    for layers in ([layer(full), layer(link)], [layer(full, link)]):
        tree = stack.merged(*layers)
        assert tree.keys() == {"d"}
        assert tree["d"]["target"] == "elsewhere"


@pytest.mark.parametrize("stated", [[folder("lib/")], []])
def test_a_directory_replaces_a_lower_symlink(stack, stated):
    lower = layer(file("usr/lib/old"), symlink("lib", "usr/lib"))
    tree = stack.merged(lower, layer(*stated, file("lib/x")))
    assert tree.keys() == {"usr", "usr/lib", "usr/lib/old", "lib", "lib/x"}


def test_a_symlink_of_the_same_layer_leads_to_its_directory(stack):
    tree = stack.merged(layer(folder("usr/lib"), symlink("lib", "/usr/lib"), file("lib/x")))
    assert tree.keys() == {"usr", "usr/lib", "usr/lib/x", "lib"}


def test_implicit_parents_are_roots_and_open_to_all(stack):
    shared = folder("shared", 0o2770, gid=50)
    umask = os.umask(0o077)
    try:
        tree = stack.merged(layer(file("p/q/f", uid=7), shared, file("shared/r/f")))
    finally:
        os.umask(umask)
    for path in ("p", "p/q", "shared/r"):
        assert (tree[path]["mode"], tree[path]["owner"]) == ("drwxr-xr-x", [0, 0])
    assert tree["p/q/f"]["mode"] == "-rw-r--r--"


def test_owners_modes_and_attributes_are_kept(stack):
    xattrs = {
        "security.capability": CAPABILITY,
        "system.posix_acl_access": ACL,
        "user.binary": b"\0\xff\n=",
        "user.empty": b"",
    }
    owner = {"uid": 1000, "gid": 3_000_000}
    tree = stack.merged(
        layer(
            file("setuid", "x", mode=0o4755, **owner),
            file("ping", "x", xattrs=xattrs, **owner),
            folder("tmp", 0o1777, xattrs={"user.a": b"b"}, **owner),
            fifo("pipe", mode=0o620, xattrs={"user.a": b"b"}, **owner),
            symlink("link", "setuid", xattrs={"user.a": b"b"}, **owner),
        )
    )
    assert {path: facts["mode"] for path, facts in tree.items()} == {
        "setuid": "-rwsr-xr-x",
        "ping": "-rw-r--r--",
        "tmp": "drwxrwxrwt",
        "pipe": "prw--w----",
        "link": "lrwxrwxrwx",
    }
    assert all(facts["owner"] == [1000, 3_000_000] for facts in tree.values())
    assert tree["ping"]["xattrs"] == {name: value.hex() for name, value in xattrs.items()}
    assert tree["tmp"]["xattrs"] == {"user.a": b"b".hex()}


def test_times_are_kept_however_directories_are_revisited(stack):
    entries = [folder("a"), folder("b"), file("a/f", mtime=1.25), symlink("b/l", "f", mtime=-2.5)]
    tree = stack.merged(layer(*entries, file("a/implicit/f"), whiteout("b/gone"), fifo("a/p")))
    assert {tree[path]["mtime"] for path in ("a", "b", "a/p")} == {MTIME * 10**9}
    assert (tree["a/f"]["mtime"], tree["b/l"]["mtime"]) == (1_250_000_000, -2_500_000_000)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_odd_names_survive_in_each_format(stack, format):
    name = "d" * 120 + "/" + os.fsdecode(b"caf\xc3\xa9 \xff\n")
    roomy = format != tarfile.USTAR_FORMAT
    target, uid, mtime = ("t" * 300, 4_000_000_000, -1) if roomy else ("t" * 100, 1, 0)
    entries = file(name, uid=uid, mtime=mtime), symlink("link", target)
    tree = stack.merged(Layer.of(tar(*entries, format=format)))
    assert (tree[name]["owner"], tree[name]["mtime"]) == ([uid, 0], mtime * 10**9)
    assert tree["link"]["target"] == target


@pytest.mark.needs_subordinate_ids
async def test_a_container_sees_layers_of_mixed_compression(site):
    unpadded = tar(opaque("d"), file("d/new", "plain\n")).rstrip(b"\0")
    image = busybox_image(
        site.path / "layout",
        layer(file("d/old"), file("x", "zstd\n"), hard_link("y", "x"), compression="zstd"),
        layer(whiteout("x"), file("setuid", "gzip\n", mode=0o4755, uid=1000)),
        Layer.of(unpadded, "plain"),
    )
    script = "cat /y /setuid /d/*; stat -c '%a %u' /setuid; test ! -e /x"
    async with site.engine() as engine:
        result = await run(engine, sh(script, image=image.reference))
    assert (result.exit_code, result.stdout) == (0, b"zstd\ngzip\nplain\n4755 1000\n")
