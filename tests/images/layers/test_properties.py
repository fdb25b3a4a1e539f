"""Random stacks of layers, mounted by the kernel, against a dictionary of paths."""

import hashlib
import random
import stat
import tarfile
from contextlib import suppress
from unittest.mock import ANY

import pytest

from asynccontainer.errors import Error
from tests.support import images

TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "fifo": stat.S_IFIFO}
IMPLICIT = {"mode": "drwxr-xr-x", "owner": [0, 0], "mtime": ANY, "xattrs": {}}


class Model:
    def __init__(self):
        self.tree = {}
        self.fresh = set()  # What the current layer wrote.
        self.deleted = set()  # What it has whiteouts for.

    def is_directory(self, path):
        return path in self.tree and self.tree[path]["mode"][0] == "d"

    def remove(self, prefix, *, lower_only):
        for path in [path for path in self.tree if f"{path}/".startswith(prefix)]:
            if not (lower_only and path in self.fresh):
                del self.tree[path]
                self.fresh.discard(path)

    def put(self, path, facts):
        if not (facts["mode"][0] == "d" and self.is_directory(path)):
            self.remove(f"{path}/", lower_only=False)
        self.tree[path] = facts
        self.fresh.add(path)


def random_entry(chance, model):
    """An entry, applied to the model; None if the dice gave an impossible one."""
    names = chance.choices("abc", k=chance.randint(1, 3))
    path = "/".join(names)
    kind = chance.choice([*TYPES, "file", "folder", "symlink", "link", "whiteout", "opaque"])
    parents = ["/".join(names[:end]) for end in range(1, len(names) + (kind == "opaque"))]
    files = sorted(each for each in model.fresh if not model.is_directory(each))
    originals = [each for each in files if not f"{each}/".startswith(f"{path}/")]
    if set(parents) & set(files) or (kind == "link" and not originals):
        return None
    if kind in ("whiteout", "opaque") and set(parents) & (model.deleted - model.fresh):
        return None
    for parent in parents:
        if parent not in model.fresh:
            model.put(parent, IMPLICIT)

    name = chance.choice(["", "./", "/"]) + path
    if kind in ("whiteout", "opaque"):
        model.remove(f"{path}/", lower_only=True)
        if kind == "whiteout":
            model.deleted.add(path)
        return getattr(images, kind)(name)
    if kind == "link":
        original = chance.choice(originals)
        model.put(path, model.tree[original])
        return images.hard_link(name, original)

    uid, gid, mtime = (chance.choice([0, 1000, 70_000, 2**31 - 1]) for _ in range(3))
    fields = {"uid": uid, "gid": gid, "mtime": mtime}
    facts = {"owner": [uid, gid], "mtime": mtime * 10**9, "xattrs": {}}
    if kind == "symlink":
        target = chance.choice(["a", "/b/c", "../..", "x" * 200])
        model.put(path, facts | {"mode": "lrwxrwxrwx", "target": target})
        return images.symlink(name, target, **fields)
    fields["mode"] = chance.randrange(0o10000)
    facts["mode"] = stat.filemode(TYPES[kind] | fields["mode"])
    if kind == "file":
        fields["data"] = chance.randbytes(chance.choice([0, 1, 511, 512, 513, 90_000]))
        facts |= {"content": hashlib.sha256(fields["data"]).hexdigest(), "links": ANY}
    model.put(path, facts)
    return getattr(images, kind)(name, **fields)


@pytest.mark.parametrize("seed", range(8))
def test_the_overlay_shows_what_the_model_holds(stack, seed):
    chance = random.Random(seed)
    for _ in range(20):
        model, layers = Model(), []
        for _ in range(chance.randint(1, 5)):
            model.fresh, model.deleted = set(), set()
            entries = [random_entry(chance, model) for _ in range(chance.randrange(16))]
            format = chance.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
            archive = images.tar(*filter(None, entries), format=format)
            layers.append(images.Layer.of(archive, chance.choice(list(images.COMPRESSORS))))
        assert stack.merged(*layers) == model.tree


def test_any_damage_to_headers_ends_in_a_clear_error_or_a_layer(stack):
    chance = random.Random(0)
    sparse = {"GNU.sparse.size": "10", "GNU.sparse.map": "2,4"}
    sound = images.tar(
        images.folder("d", mtime=1.5, xattrs={"user.a": b"b"}),
        images.file("d/f", "data", pax_headers=sparse, uid=2**31),
        images.hard_link("h", "d/f"),
        images.symlink("l", "x" * 120),
    ).rstrip(b"\0")
    places = [at for at, byte in enumerate(sound) if byte]
    unpacked = 0
    for _ in range(300):
        archive = bytearray(sound + bytes(1024))
        for at in chance.sample(places, 2):
            archive[at] = chance.choice(b"\0\x80\xff-/.079 =\nSLKxg")
        for start in range(0, len(sound), 512):
            if sound[start + 257 : start + 262] == b"ustar":
                checksum = tarfile.calc_chksums(archive[start : start + 512])[0]
                archive[start + 148 : start + 156] = b"%06o\0 " % checksum
        with suppress(Error):
            stack.unpack(images.Layer.of(bytes(archive), "plain"))
            unpacked += 1
    assert 30 < unpacked < 270
