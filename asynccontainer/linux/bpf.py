"""The device filter of a v2 cgroup."""

import ctypes
import os
import struct
from collections.abc import Iterable

from asynccontainer.linux.descriptors import held
from asynccontainer.linux.libc import syscall

# "c" or "b", the major, and the minor or None for every minor.
DeviceNumber = tuple[str, int, int | None]

_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE = 15
_ATTACH_CGROUP_DEVICE = 6
# The filters of the cgroups above still apply, and one below cannot override this.
_ALLOW_MULTI = 2

_KINDS = {"b": 1, "c": 2}
_ACCESS_MKNOD = 1

_LOAD_WORD, _AND, _SHIFT_RIGHT, _MOVE, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0x77, 0xB7, 0x55, 0x95
_RESULT, _CONTEXT, _KIND, _ACCESS, _MAJOR, _MINOR = range(6)


def _instruction(
    code: int, target: int = 0, *, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | target, offset, value)


def _answer(allowed: bool) -> bytes:
    return _instruction(_MOVE, _RESULT, value=allowed) + _instruction(_EXIT)


def _allow_if(wanted: dict[int, int | None]) -> bytes:
    code = _answer(True)
    for register, value in reversed(wanted.items()):
        if value is not None:
            code = _instruction(_SKIP_UNLESS, register, offset=len(code) // 8, value=value) + code
    return code


def _assemble(devices: Iterable[DeviceNumber], any_mknod: bool) -> bytes:
    # The context is three words: access << 16 | kind, the major and the minor.
    parts = [
        _instruction(_LOAD_WORD, _KIND, source=_CONTEXT),
        _instruction(_AND, _KIND, value=0xFFFF),
        _instruction(_LOAD_WORD, _ACCESS, source=_CONTEXT),
        _instruction(_SHIFT_RIGHT, _ACCESS, value=16),
        _instruction(_LOAD_WORD, _MAJOR, source=_CONTEXT, offset=4),
        _instruction(_LOAD_WORD, _MINOR, source=_CONTEXT, offset=8),
    ]
    for kind, major, minor in devices:
        parts.append(_allow_if({_KIND: _KINDS[kind], _MAJOR: major, _MINOR: minor}))
    if any_mknod:
        parts.append(_allow_if({_ACCESS: _ACCESS_MKNOD}))
    return b"".join(parts) + _answer(False)


def filter_devices(directory: str, devices: Iterable[DeviceNumber], *, any_mknod: bool) -> None:
    """Deny a cgroup all devices but these. It keeps the filter when this process has gone."""
    code = _assemble(devices, any_mknod)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(1)
    addresses = ctypes.addressof(instructions), ctypes.addressof(licence)
    load = struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses)
    with (
        held(os.open(directory, os.O_RDONLY | os.O_DIRECTORY)) as cgroup,
        held(syscall("bpf", _PROG_LOAD, load, len(load), about=directory)) as program,
    ):
        attach = struct.pack("4I", cgroup, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI)
        syscall("bpf", _PROG_ATTACH, attach, len(attach), about=directory)
