"""One container that changes its files in every way, and what an image of it must hold."""

import hashlib
import io
import json
import os
import struct
import tarfile

from tests.support import images
from tests.support.images import device, file, folder, hard_link, layer, symlink

CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
LONG = "d" * 120 + "/" + "f" * 200
BASE = layer(
    *(folder("srv"), folder("srv/tree"), file("srv/tree/old"), file("srv/gone", "x")),
    *(folder("srv/was-directory"), file("srv/was-directory/x"), file("srv/was-file")),
    file("srv/ping", "elf", mode=0o755, xattrs={"security.capability": CAPABILITY}),
    file("srv/noted", "text", xattrs={"user.note": b"\xff\0kept"}),
    *(file("srv/same", "same"), hard_link("srv/same-too", "srv/same"), device("srv/disk", 8, 0)),
    *(folder("run"), folder("var"), symlink("var/run", "../run"), file("etc/hosts", "image's")),
)
CHANGES = f"""
cd /srv
rm gone; rm -r tree; mkdir tree; echo new > tree/only
rm -r was-directory was-file; echo file > was-directory; mkdir was-file
touch ping noted /home/app/made
echo secret > setuid; chown 1000:50 setuid 2>/dev/null || true; chmod 6750 setuid
ln setuid second-name; ln -s {LONG} link; mkfifo -m 620 pipe
mkdir -p {LONG.partition("/")[0]}; echo deep > {LONG}; echo raw > "$(printf 'caf\\351')"
echo edited >> /etc/hosts; echo scratch > /var/run/deep/scratch/file
"""


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(done, cause):
    assert done.returncode, done.stdout
    assert cause in done.stderr


def base_image(directory):
    return images.busybox_image(directory / "layout", BASE, Env=["A=image", "B=image"], Cmd=["sh"])


def commit_changes(cli, image, name="mine"):
    """Run the changes, commit them, and give the image's id."""
    flags = ("--name", "changed", "--network", "none", "--tmpfs", "/var/run/deep/scratch")
    succeeds(cli("run", *flags, "-e", "B=spec", image, "sh", "-ec", CHANGES))
    return succeeds(cli("commit", "changed", name)).strip()


def read_archive(data):
    """The config and the layers' tars of an archive's first image, which must agree."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        saved = json.load(archive.extractfile("manifest.json"))[0]
        config = json.load(archive.extractfile(saved["Config"]))
        tars = [archive.extractfile(each).read() for each in saved["Layers"]]
    digests = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in tars]
    assert config["rootfs"]["diff_ids"] == digests
    return config, tars


def entries(tar):
    """By name, each entry's header and data."""
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return {
            each.name: (each, archive.extractfile(each).read() if each.isreg() else None)
            for each in archive
        }


def saved(cli, image):
    return read_archive(succeeds(cli("save", image, text=False)))


def assert_holds_the_changes(cli, image, *, has_many_ids):
    config, tars = saved(cli, "mine")
    assert config["rootfs"]["diff_ids"][:2] == [each.diff_id for each in image.layers]
    top = entries(tars[-1])
    assert {name.removeprefix("srv/") for name in top} - {"was-file/.wh..wh..opq"} == {
        *("srv", ".wh.gone", "tree", "tree/.wh..wh..opq", "tree/only", "was-directory", "was-file"),
        *("ping", "noted", "setuid", "second-name", "link", "pipe", LONG, os.path.dirname(LONG)),
        *(os.fsdecode(b"caf\xe9"), "home", "home/app", "home/app/made"),
    }

    def owner(name):
        return top[name][0].uid, top[name][0].gid

    def attribute(name, key):
        return os.fsencode(top[name][0].pax_headers[f"SCHILY.xattr.{key}"])

    assert (owner("home/app"), owner("srv/tree/only")) == ((1000, 1000), (0, 0))
    assert owner("srv/second-name") == ((1000, 50) if has_many_ids else (0, 0))
    assert (top["srv/second-name"][0].mode, top["srv/second-name"][1]) == (0o6750, b"secret\n")
    assert (top["srv/setuid"][0].islnk(), top["srv/setuid"][0].linkname) == (
        True,
        "srv/second-name",
    )
    assert (top["srv/pipe"][0].isfifo(), top["srv/pipe"][0].mode) == (True, 0o620)
    assert top["srv/link"][0].linkname == LONG
    assert attribute("srv/ping", "security.capability") == CAPABILITY
    assert attribute("srv/noted", "user.note") == b"\xff\0kept"
    assert not any("overlay" in key for header, _ in top.values() for key in header.pax_headers)
    assert config["config"]["Env"] == ["A=image", "B=spec"]
    script = "ls /srv/tree; cat /srv/link; test ! -e /srv/gone"
    run = cli("run", "--rm", "--network", "none", "mine", "sh", "-ec", script)
    assert succeeds(run) == "only\ndeep\n"


def assert_a_single_user_owns_what_it_made(cli, image, volume):
    """With a volume, a user other than root has one id, and every file on disk is its own."""
    script = "touch /tmp/made /etc/passwd /home/app/made"
    flags = ("--name", "single", "--network", "none", "-u", "app:staff", "-v", f"{volume}:/mnt/v")
    succeeds(cli("run", *flags, image.reference, "sh", "-ec", script))
    config, tars = saved(cli, succeeds(cli("commit", "single")).strip())
    assert {name: (each.uid, each.gid) for name, (each, _) in entries(tars[-1]).items()} == {
        **dict.fromkeys(("tmp", "etc", "etc/passwd", "home"), (0, 0)),
        **dict.fromkeys(("tmp/made", "home/app/made"), (1000, 50)),
        "home/app": (1000, 1000),
    }
    assert config["config"]["User"] == "app:staff"
