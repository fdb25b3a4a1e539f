"""What the command line can tell about the engine of a state directory, without asking it."""

import os
from collections.abc import Iterator
from pathlib import Path

from asynccontainer.gpu.leases.directory import BACKUP_DIRS
from asynccontainer.settings import Settings
from asynccontainer.settings.parsed import ROOT_LEASE_DIR, USER_LEASE_DIR
from asynccontainer.settings.saved import ResolvedSettings


def agent_settings(explicit: dict[str, str]) -> Settings:
    """What the agent has, or would get if `launch` started one."""
    resolved = ResolvedSettings(explicit)
    with resolved.naming_saved():
        return resolved.settings()


def unshared_leases(
    ours: Path, usual: tuple[Path, ...] = (ROOT_LEASE_DIR, USER_LEASE_DIR)
) -> str | None:
    """A warning, if some engine of this host may grant a GPU that ours has granted."""
    if ours == USER_LEASE_DIR:
        return ". ".join(_unseen_by_a_user()) or None
    for other in () if ours == ROOT_LEASE_DIR else usual:
        if os.path.isdir(other) and os.path.realpath(other) != os.path.realpath(ours):
            return (
                f"engines that use {other} cannot see the leases in {ours}, and may grant the "
                "same GPU; give all one --lease-dir, or each its own --nvidia-gpu-devices"
            )
    return None


def _unseen_by_a_user() -> Iterator[str]:
    backups = (str(path.parent) for path in BACKUP_DIRS)
    has_backup = any(os.access(each, os.W_OK) and not _is_private(each) for each in backups)
    if not has_backup and _is_private(str(USER_LEASE_DIR.parent)):
        yield (
            f"{USER_LEASE_DIR.parent} is private to this job or service, so engines outside it "
            "cannot see these leases; give all one --lease-dir, or each its own GPUs"
        )
    if os.path.isdir(ROOT_LEASE_DIR) and not os.access(ROOT_LEASE_DIR, os.R_OK | os.X_OK):
        yield f"root's leases in {ROOT_LEASE_DIR} cannot be read; have root give it mode 755"


def _is_private(directory: str) -> bool:
    """Whether another directory is bound over it here, but not for the host's first process."""

    def mounts(pid: str) -> list[list[bytes]]:
        rows = map(bytes.split, Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines())
        return [row[2:4] for row in rows if row[4] == os.fsencode(directory)]

    try:
        return mounts("self") != mounts("1")
    except OSError:
        return False
