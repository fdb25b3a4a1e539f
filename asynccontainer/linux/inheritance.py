"""Undoing what a process inherits from whoever started it, and would pass on to containers.

Pid 1 stands for the host's own policy, such as isolated CPUs or a pod's OOM score. Cgroups are
not touched, so their limits and CPU sets hold.
"""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

from asynccontainer.linux.libc import syscall

_UNLIMITED = resource.RLIM_INFINITY
# Hosts have no limit on these, and a container can have no more than its engine's hard limit.
_USUALLY_UNLIMITED = {
    "file size": resource.RLIMIT_FSIZE,
    "CPU time": resource.RLIMIT_CPU,
    "address space": resource.RLIMIT_AS,
    "data size": resource.RLIMIT_DATA,
}
_COUNTED = (
    *(resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK),
    *(resource.RLIMIT_SIGPENDING, resource.RLIMIT_MSGQUEUE, resource.RLIMIT_RTTIME),
    *(resource.RLIMIT_RSS, resource.RLIMIT_NICE),
)
_USUAL_STACK = 8 << 20
_KERNELS_OPEN_FILES = 4096
# systemd gives a user's processes this score, and lets them take little of it back.
_USUAL_OOM_SCORE = 200
_IOPRIO_WHO_PROCESS = 1
_PR_SET_TIMERSLACK, _PR_SET_THP_DISABLE = 29, 41
_USUAL_TIMER_SLACK = 50_000


def reset_signals() -> None:
    """Unblock all signals, and ignore only those that Python itself does."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def raise_soft_limits() -> None:
    """Raise the soft resource limits to the hard ones."""
    for number in (*_USUALLY_UNLIMITED.values(), *_COUNTED):
        hard = resource.getrlimit(number)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(number, (hard, hard))


def reset(task: int | None = None, *, is_confined: bool = False) -> list[str]:
    """Undo all that can be undone, and name the rest. Call it before any thread starts.

    A batch system confines a job by affinity, memory policy and hard limits. If this process
    `is_confined`, those stay, except that it regains the CPUs of its job's first process, `task`.
    """
    reset_signals()
    kept = [] if is_confined else _raise_hard_limits()
    raise_soft_limits()
    stack = resource.getrlimit(resource.RLIMIT_STACK)[1]
    usual = _USUAL_STACK if stack == _UNLIMITED else min(stack, _USUAL_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (usual, stack))
    model = task if is_confined else 1
    # A seccomp filter or the kernel's configuration may refuse any of these.
    with suppress(OSError):
        if model:
            os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(model))
    with suppress(OSError):
        if not is_confined:
            syscall("set_mempolicy", 0, None, 0)
    with suppress(OSError):
        syscall("ioprio_set", _IOPRIO_WHO_PROCESS, 0, 0)
    with suppress(OSError):
        syscall("personality", 0)
    kept += _reset_priority(model or 0) + _reset_oom_score(model or "self")
    with suppress(OSError):
        syscall("prctl", _PR_SET_TIMERSLACK, _USUAL_TIMER_SLACK)
        syscall("prctl", _PR_SET_THP_DISABLE, 0)
    return kept


def _raise_hard_limits() -> list[str]:
    for number in (*_USUALLY_UNLIMITED.values(), *_COUNTED, resource.RLIMIT_STACK):
        soft, hard = resource.getrlimit(number)
        with suppress(OSError, ValueError):  # Both calls take privileges.
            most = resource.prlimit(1, number)[1]
            if hard != _UNLIMITED and (most == _UNLIMITED or most > hard):
                resource.setrlimit(number, (soft, most))
    kept = [
        f"a hard limit on {name}"
        for name, number in _USUALLY_UNLIMITED.items()
        if resource.getrlimit(number)[1] != _UNLIMITED
    ]
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _KERNELS_OPEN_FILES:
        kept.append(f"a hard limit of {files} open files")
    return kept


def _reset_priority(model: int) -> list[str]:
    kept = []
    usual = _usual(lambda: os.getpriority(os.PRIO_PROCESS, model))
    with suppress(OSError):
        if os.sched_getscheduler(0) != os.SCHED_OTHER:
            kept.append("the scheduling policy")
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            kept.clear()
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, usual)
    if (nice := os.getpriority(os.PRIO_PROCESS, 0)) > usual:
        kept.append(f"nice {nice}")
    return kept


def _oom_score(pid: int | str) -> int:
    with open(f"/proc/{pid}/oom_score_adj") as file:
        return int(file.read())


def _reset_oom_score(model: int | str) -> list[str]:
    own = "self"
    usual = _usual(lambda: _oom_score(model))
    # Without privileges there is a floor, which cannot be read.
    for score in (usual, max(usual, _USUAL_OOM_SCORE)):
        with suppress(OSError):
            if _oom_score(own) != score:
                with open("/proc/self/oom_score_adj", "w") as file:
                    file.write(str(score))
            return []
    score = _oom_score(own)
    return [f"oom_score_adj {score}"] if score > max(usual, _USUAL_OOM_SCORE) else []


def _usual(read: Callable[[], int]) -> int:
    """The model's value, though never a favour that was meant for the model alone."""
    try:
        return max(read(), 0)
    except OSError:
        return 0
