"""A system call filter as rules, compiled by the system's libseccomp."""

import ctypes
import errno
import os
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from asynccontainer.errors import Error
from asynccontainer.isolators.privileges.programs import (
    ALLOW,
    KILL_PROCESS,
    LOG,
    NOT_IMPLEMENTED,
    answer,
    evaluate,
)
from asynccontainer.linux.descriptors import memfd_create
from asynccontainer.linux.libc import MACHINE
from asynccontainer.linux.seccomp import INSTRUCTION_SIZE

COMPARISONS = {"NE": 1, "LT": 2, "LE": 3, "EQ": 4, "GE": 5, "GT": 6, "MASKED_EQ": 7}

# By libseccomp's names: the other conventions by which this machine's kernel can be called.
OTHER_ARCHITECTURES = {"x86_64": ("x86", "x32"), "aarch64": ("arm",)}.get(MACHINE, ())

_MAX_INSTRUCTIONS = 4096
_UNKNOWN_CALL = -1
# libseccomp's numbers for the calls that 32-bit x86 also reaches through socketcall and ipc.
_MULTIPLEXED = range(-224, -100)
_ATTRIBUTE_BAD_ARCHITECTURE = 2
# From this number on, all architectures agree; from that one on come x32's and arm's own calls.
_FIRST_SHARED_CALL, _END_OF_CALLS = 424, 1024


class Condition(NamedTuple):
    """A test of one argument. For MASKED_EQ, `value` is the mask and `masked` what must remain."""

    argument: int
    comparison: str
    value: int
    masked: int = 0


class Rule(NamedTuple):
    """The action for some system calls, if all the conditions hold."""

    names: Sequence[str]
    action: int
    conditions: Sequence[Condition] = ()


class Filter(NamedTuple):
    """A seccomp filter's rules, and its action for all other calls."""

    default: int
    rules: Sequence[Rule]
    other_architectures: Sequence[str]


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Error(
            "cannot filter system calls: libseccomp.so.2 is missing\n"
            'Install libseccomp2 (libseccomp on RPM hosts), or set "seccomp": "unconfined".'
        ) from None
    pointer, word, number = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_int
    library.seccomp_init.argtypes, library.seccomp_init.restype = (word,), pointer
    library.seccomp_release.argtypes = (pointer,)
    library.seccomp_attr_set.argtypes = (pointer, number, word)
    library.seccomp_arch_resolve_name.restype = word
    library.seccomp_arch_add.argtypes = (pointer, word)
    library.seccomp_rule_add_array.argtypes = (pointer, word, number, word, ctypes.c_char_p)
    library.seccomp_syscall_resolve_name_arch.argtypes = (word, ctypes.c_char_p)
    library.seccomp_syscall_resolve_num_arch.argtypes = (word, number)
    library.seccomp_syscall_resolve_num_arch.restype = pointer
    library.seccomp_export_bpf.argtypes = (pointer, number)
    return library


def architecture_token(name: str = MACHINE) -> int:
    """libseccomp's number for an architecture."""
    token: int = _library().seccomp_arch_resolve_name(name.encode())
    return token


def call_number(name: str, token: int = 0) -> int:
    """A system call's number, negative if the architecture lacks it. Token 0 is the native one."""
    number: int = _library().seccomp_syscall_resolve_name_arch(token, name.encode())
    return number


def compile_filter(source: Filter) -> bytes:
    """The program for the kernel. Raises ValueError if the rules cannot make one."""
    # Loading takes time by the instruction, and libseccomp spends at least one on each call.
    # So calls that are simply allowed go first, as ranges, and libseccomp gets the rest.
    named = {name for rule in source.rules for name in rule.names}
    special = {
        name
        for rule in source.rules
        if rule.conditions or rule.action != ALLOW
        for name in rule.names
    }
    plain, program = named - special, b""
    for architecture in (MACHINE, *source.other_architectures):
        token = architecture_token(architecture)
        numbers = {name: call_number(name, token) for name in plain}
        special |= {name for name, number in numbers.items() if number in _MULTIPLEXED}
        reported = architecture_token() if architecture == "x32" else token
        program += answer(ALLOW, (number for number in numbers.values() if number >= 0), reported)
    if source.default not in (ALLOW, LOG):
        # ENOSYS for what is newer than the rules, so that libc falls back on older calls.
        last = max([0, *map(call_number, named)])
        scope = architecture_token() if last < _FIRST_SHARED_CALL else None
        program += answer(NOT_IMPLEMENTED, range(last + 1, _END_OF_CALLS), scope)
    rest = [rule._replace(names=[n for n in rule.names if n in special]) for rule in source.rules]
    program += compile_by_libseccomp(source._replace(rules=rest))
    check_length(program)
    return program


def check_length(program: bytes) -> None:
    """Raise ValueError if the program is too long for the kernel."""
    if len(program) > _MAX_INSTRUCTIONS * INSTRUCTION_SIZE:
        raise ValueError(f"it needs more than the kernel's {_MAX_INSTRUCTIONS} instructions")


def compile_by_libseccomp(source: Filter) -> bytes:
    """The program as libseccomp alone compiles it."""
    library = _library()
    context = library.seccomp_init(source.default)
    if not context:
        raise ValueError("libseccomp does not support its default action")
    try:
        library.seccomp_attr_set(context, _ATTRIBUTE_BAD_ARCHITECTURE, KILL_PROCESS)
        for name in source.other_architectures:
            library.seccomp_arch_add(context, architecture_token(name))
        for rule in source.rules:
            if rule.action != source.default:
                _add(context, rule)
        with open(memfd_create("seccomp"), "rb", buffering=0) as file:
            if code := library.seccomp_export_bpf(context, file.fileno()):
                raise ValueError(f"libseccomp cannot compile it: {os.strerror(-code)}")
            file.seek(0)
            return file.readall()
    finally:
        library.seccomp_release(context)


def _add(context: int, rule: Rule) -> None:
    conditions = b"".join(
        struct.pack("IIQQ", each.argument, COMPARISONS[each.comparison], each.value, each.masked)
        for each in rule.conditions
    )
    add = _library().seccomp_rule_add_array
    for name in rule.names:
        if (number := call_number(name)) == _UNKNOWN_CALL:  # Newer than libseccomp.
            continue
        if code := add(context, rule.action, number, len(rule.conditions), conditions):
            cause = "contradicts another" if code == -errno.EEXIST else "is refused by libseccomp"
            raise ValueError(f"a rule for {name} {cause}")


def action_for(program: bytes, name: str, *arguments: int) -> int:
    """What the kernel would answer to this native call under the program."""
    return evaluate(program, architecture_token(), call_number(name), *arguments)


def passed_only_by(program: bytes, other: bytes) -> list[str]:
    """The native calls that one program lets pass and the other does not, with arguments of 0."""
    token = architecture_token()
    return [
        name
        for number in range(_END_OF_CALLS)
        if evaluate(program, token, number) in (ALLOW, LOG)
        and evaluate(other, token, number) not in (ALLOW, LOG)
        and (name := _call_name(number))
    ]


def _call_name(number: int) -> str | None:
    if not (text := _library().seccomp_syscall_resolve_num_arch(0, number)):
        return None
    name = ctypes.string_at(text).decode()
    _library().free(ctypes.c_void_p(text))
    return name
