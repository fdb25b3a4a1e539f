"""What a tree holds, for comparing. As a program it prints that for a directory, as JSON."""

import hashlib
import json
import os
import stat
import sys


def describe(path):
    found = os.lstat(path)
    facts = {
        "mode": stat.filemode(found.st_mode),
        "owner": [found.st_uid, found.st_gid],
        "mtime": found.st_mtime_ns,
        "xattrs": {
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in os.listxattr(path, follow_symlinks=False)
            if name != "security.selinux"
        },
    }
    if stat.S_ISLNK(found.st_mode):
        facts["target"] = os.readlink(path)
    elif stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            facts["content"] = hashlib.file_digest(file, "sha256").hexdigest()
        facts["links"] = found.st_nlink
    return facts


def snapshot(root, skip=()):
    """The facts of every path beneath the root. A listed name that cannot be opened raises."""
    tree, pending = {}, [""]
    while pending:
        directory = pending.pop()
        for name in os.listdir(f"{root}/{directory}"):
            if (path := directory + name) not in skip:
                tree[path] = describe(f"{root}/{path}")
                if tree[path]["mode"][0] == "d":
                    pending.append(path + "/")
    return tree


if __name__ == "__main__":
    json.dump(snapshot(sys.argv[1], sys.argv[2:]), sys.stdout)
