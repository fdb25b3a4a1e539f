"""Loop devices that go by themselves, and of which a file never has two."""

import errno
import fcntl
import os
import struct
import time

from asynccontainer.linux.descriptors import held

CONTROL = "/dev/loop-control"

_GET_STATUS, _CONFIGURE, _GET_FREE = 0x4C05, 0x4C0A, 0x4C82
_AUTOCLEAR, _DIRECT_IO = 4, 16
_SECTOR = 512
# struct loop_config: the file, the block size and the flags.
_CONFIG = struct.Struct("II52xI240x")
# struct loop_info64: the file's device and inode.
_STATUS = struct.Struct("QQ216x")
# struct flock: the kind, whence, start, length and pid.
_LOCK = struct.Struct("hhqqi4x")
_PATIENCE_SECONDS, _PAUSE_SECONDS = 60, 0.005


def open_device(path: str) -> tuple[int, str]:
    """A descriptor and the path of the file's loop device, which is set up if it has none.

    The kernel clears the device when its last descriptor and its last mount have gone.

    The file is locked through the open file that the device holds, so the lock lasts exactly as
    long as the device does. The lock's length tells the device's number.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with held(os.open(path, os.O_RDWR)) as file:
            number = _locked_for(file)
            if found := _set_up(file) if number is None else _join(file, number):
                return found
        time.sleep(_PAUSE_SECONDS)  # A device that is being set up or cleared sends no event.
    raise OSError(errno.ETIMEDOUT, "its loop device stays busy", path)


def _locked_for(file: int) -> int | None:
    answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 1, 0))
    kind, _, _, length, _ = _LOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK or not length else int(length) - 1


def _set_up(file: int) -> tuple[int, str] | None:
    """None if another process was quicker to take the file or the device."""
    with held(os.open(CONTROL, os.O_RDWR)) as control:
        number = fcntl.ioctl(control, _GET_FREE)
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, number + 1, 0))
        with held(os.open(path := f"/dev/loop{number}", os.O_RDWR)) as device:
            # Direct I/O keeps the data from being cached twice.
            fcntl.ioctl(device, _CONFIGURE, _CONFIG.pack(file, _SECTOR, _AUTOCLEAR | _DIRECT_IO))
            return os.dup(device), path
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EBUSY, errno.ENXIO):
            raise
        return None


def _join(file: int, number: int) -> tuple[int, str] | None:
    """None unless that device has the file. While it is open, it cannot lose it."""
    ours = os.fstat(file)
    try:
        with held(os.open(path := f"/dev/loop{number}", os.O_RDONLY)) as device:
            backing = _STATUS.unpack(fcntl.ioctl(device, _GET_STATUS, bytes(_STATUS.size)))
            return (os.dup(device), path) if backing == (ours.st_dev, ours.st_ino) else None
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
