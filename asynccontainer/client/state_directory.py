"""The agent's files in a state directory: its socket, locks and log.

`agent.lock` is held by the directory's one engine. `start.lock`, the gate, is held by whoever
starts an engine until that one listens, so that nobody else starts one meanwhile.
"""

import fcntl
import os
from contextlib import suppress

from asynccontainer.errors import Error, SettingsError

# Locks offer no event to wait for, and are contended only while an agent starts or leaves.
POLL_SECONDS = 0.01
START_SECONDS = 120

# Added to a socket's path, it names the note that says which Slurm step listens there.
CLAIM_SUFFIX = ".slurm"

_LARGEST_LOG = 4 << 20
_SIGNS_OF_OURS = {"start.lock", "state.db"}
_OVERWRITTEN = {"agent.log", "agent.settings", "agent.sock", "containers", "isolators", "reserve"}


class StateDirectory:
    def __init__(self, path: str) -> None:
        self.path = path
        self.socket = os.path.join(path, "agent.sock")
        self.lock = os.path.join(path, "agent.lock")
        self.gate = os.path.join(path, "start.lock")
        self.log = os.path.join(path, "agent.log")

    def open_gate(self) -> int:
        """Make the directory, or check that it can be ours, and open its gate."""
        try:
            with suppress(FileExistsError):
                os.makedirs(self.path, 0o700)
            self._make_private()
        except OSError as error:
            raise self._unusable(error.strerror) from None
        return self.open_lock(self.gate)

    def open_lock(self, path: str) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def _make_private(self) -> None:
        entry, found = os.lstat(self.path), os.stat(self.path)
        if found.st_uid != os.geteuid():
            raise self._unusable(f"it belongs to another user (uid {found.st_uid})")
        if entry.st_uid not in (0, found.st_uid):
            raise self._unusable(f"it is a link that another user made (uid {entry.st_uid})")
        names = set(os.listdir(self.path)) - {"lost+found"}
        if not names:
            os.chmod(self.path, 0o700)
        elif found.st_mode & 0o022:
            raise self._unusable("other users can write to it")
        elif not names & _SIGNS_OF_OURS and (clashes := names & _OVERWRITTEN):
            raise self._unusable(f"it holds {min(clashes)!r}, which asynccontainer did not make")

    def _unusable(self, cause: str | None) -> SettingsError:
        return SettingsError(
            f"cannot use {self.path} as the state directory: {cause}; "
            "give --state-dir a new folder of your own"
        )

    def stuck(self) -> Error:
        return Error(
            f"a process holds {self.path} but does not answer at {self.socket}; "
            f"`fuser {self.lock} {self.gate}` names it"
        )

    def open_log(self) -> int:
        """The background agent's log, or nowhere if the disk has no room for one."""
        try:
            log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        except OSError:
            return os.open(os.devnull, os.O_WRONLY)
        if os.fstat(log).st_size > _LARGEST_LOG:
            os.ftruncate(log, 0)
        return log


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise SettingsError(
            f"cannot lock the state directory: {error.strerror}; put it on a local file system"
        ) from None
    return True


def release(descriptor: int) -> None:
    # Closing alone would leave the lock with any forked child.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
