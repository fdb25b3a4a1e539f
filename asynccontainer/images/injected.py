"""The paths that the engine puts into a container's writable layer, which a commit leaves out.

Each has the digest of the file or the link's target that was written there, or a value below.
"""

import hashlib

from asynccontainer.runtime.plan import Plan

MOUNT_POINT = ""
# As in Docker, such a file is left out even if the container has changed it.
ANY_CONTENT = "*"

# Every container has these, so no record lists them.
EVERYWHERE = {
    **dict.fromkeys(("/proc", "/dev", "/sys"), MOUNT_POINT),
    **dict.fromkeys(("/etc/hostname", "/etc/hosts", "/etc/resolv.conf"), ANY_CONTENT),
    "/.dockerenv": hashlib.sha256(b"").hexdigest(),
    "/etc/mtab": hashlib.sha256(b"/proc/mounts").hexdigest(),
}
_BEYOND_THE_LAYER = ("/proc/", "/dev/", "/sys/")


def injected_by(plan: Plan) -> dict[str, str]:
    """What a plan puts into the writable layer, beyond what every container has."""
    targets = (each.target for each in plan.mounts if each.target not in EVERYWHERE)
    return {each: MOUNT_POINT for each in targets if not each.startswith(_BEYOND_THE_LAYER)} | {
        each.path: hashlib.sha256(each.content).hexdigest()
        for each in plan.files
        if each.path not in EVERYWHERE
    }
