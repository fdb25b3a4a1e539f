"""Init's waiting loop as a program of one page, which spares each container 2 MB of interpreter.

It does what `init._wait_for` does. Where it cannot be run, that loop simply goes on.
"""

import os
import resource
import struct
from collections.abc import Mapping

from asynccontainer.linux.descriptors import memfd_create
from asynccontainer.linux.libc import MACHINE

# The bytes beside their source. A test assembles the one and compares it with the other.
X86_64 = """
b89d000000     |          mov eax, 157                # prctl(PR_SET_DUMPABLE, 0)
bf04000000     |          mov edi, 4
31f6           |          xor esi, esi
0f05           |          syscall
b89d000000     |          mov eax, 157                # prctl(PR_SET_NAME, name)
bf0f000000     |          mov edi, 15
488d357b000000 |          lea rsi, [rip + data + 8]
0f05           |          syscall
8b1d6b000000   |          mov ebx, [rip + data]       # ebx: the command's pid
6aff           |          push -1                     # at rsp + 8: the set of all signals
6a00           |          push 0                      # at rsp: a buffer
b83d000000     | reap:    mov eax, 61                 # wait4(-1, buffer, WNOHANG, NULL)
83cfff         |          or edi, -1
4889e6         |          mov rsi, rsp
ba01000000     |          mov edx, 1
4531d2         |          xor r10d, r10d
0f05           |          syscall
39d8           |          cmp eax, ebx
7430           |          je report
85c0           |          test eax, eax
7fe3           |          jg reap
b880000000     |          mov eax, 128                # rt_sigtimedwait(all, NULL, NULL, 8)
488d7c2408     |          lea rdi, [rsp + 8]
31f6           |          xor esi, esi
31d2           |          xor edx, edx
41ba08000000   |          mov r10d, 8
0f05           |          syscall
89c6           |          mov esi, eax
83f811         |          cmp eax, 17                 # SIGCHLD
74c6           |          je reap
85c0           |          test eax, eax
7ec2           |          jle reap
b83e000000     |          mov eax, 62                 # kill(command, esi)
89df           |          mov edi, ebx
0f05           |          syscall
ebb7           |          jmp reap
b801000000     | report:  mov eax, 1                  # write(supervisor, buffer, 4)
8b3d17000000   |          mov edi, [rip + data + 4]
4889e6         |          mov rsi, rsp
ba04000000     |          mov edx, 4
0f05           |          syscall
b8e7000000     |          mov eax, 231                # exit_group(0)
31ff           |          xor edi, edi
0f05           |          syscall
               | data:
"""

_CODE = bytes.fromhex("".join(line.partition("|")[0] for line in X86_64.splitlines()))
_ADDRESS = 0x400000
_HEADERS = struct.Struct("<16sHHIQQQIHHHHHH" + "IIQQQQQQ")  # ELF's, and one segment's.
_DATA = struct.Struct("<II8s")
_SIZE = _HEADERS.size + len(_CODE) + _DATA.size
_ELF = _HEADERS.pack(
    # A static x86-64 executable that starts right after its headers,
    *(b"\x7fELF\2\1\1", 2, 62, 1, _ADDRESS + _HEADERS.size, 64, 0, 0, 64, 56, 1, 0, 0, 0),
    # and is mapped whole, to be read and executed.
    *(1, 5, 0, _ADDRESS, _ADDRESS, _SIZE, _SIZE, 0x1000),
)


def open_program(rlimits: Mapping[int, tuple[int, int]]) -> int | None:
    """An empty file for the program, made before a seccomp filter can forbid that."""
    largest, _ = rlimits.get(resource.RLIMIT_FSIZE) or resource.getrlimit(resource.RLIMIT_FSIZE)
    if 0 <= largest < _SIZE:
        return None
    try:
        return memfd_create("init") if MACHINE == "x86_64" else None
    except OSError:
        return None


def become(program: int, command: int, supervisor: int) -> None:
    """Returns only if the host forbids this."""
    try:
        os.set_inheritable(supervisor, True)
        os.write(program, _ELF + _CODE + _DATA.pack(command, supervisor, b"ac-init"))
        os.execve(f"/proc/self/fd/{program}", ["asynccontainer: init"], {})
    except OSError:
        return
