"""The files that Docker adds to every image, and that programs in images have come to expect."""

from asynccontainer.runtime.plan import File

# By this file, programs tell that they are in a container.
MARKER = File(path="/.dockerenv", content=b"", mode=0o755)
# Where `getmntent`'s callers, such as older `df` and pacman, look for the mounts.
LINKS = {"/etc/mtab": "/proc/mounts"}
