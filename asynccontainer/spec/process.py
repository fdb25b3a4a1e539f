"""How the command runs and ends: its groups, its stop signal, and whether it is pid 1."""

import posixpath
import re
import signal

from asynccontainer.spec import fields, forms
from asynccontainer.spec.problems import expected

# Programs that do an init's work themselves. Several of them refuse to run unless they are pid 1.
_INIT_PATHS = ("init", "/init", "/bin/init", "/sbin/init", "/usr/bin/init", "/usr/sbin/init")
_INIT_NAMES = (
    "catatonit", "docker-init", "dumb-init", "my_init", "openrc-init", "runit", "runit-init",
    "s6-svscan", "systemd", "tini", "tini-static",
)  # fmt: skip


def needs_init(stated: bool | None, program: str) -> bool:
    """Whether an init runs above the program: as the spec says, or else unless it is one."""
    if stated is not None:
        return stated
    return program not in _INIT_PATHS and posixpath.basename(program) not in _INIT_NAMES


def signal_number(text: str) -> int | None:
    """The number of a signal that is given as Docker allows: `15`, `TERM` or `SIGRTMIN+3`."""
    name = text.upper().removeprefix("SIG")
    if re.fullmatch(r"[0-9]{1,2}", name):
        number = int(name)
    elif match := re.fullmatch(r"(RTMIN|RTMAX)([+-][0-9]{1,2})?", name):
        # Fixed as in Docker, though musl starts one later.
        number = {"RTMIN": 34, "RTMAX": 64}[match[1]] + int(match[2] or 0)
    else:
        number = signal.Signals.__members__.get(f"SIG{name}", 0)
    return int(number) if 0 < number < signal.NSIG else None


def _check_signal(text: str) -> str:
    if not signal_number(text):
        raise expected('a signal\'s name or number, such as "SIGINT"', text)
    return text


def _check_group(text: str) -> str:
    if ":" in text:
        raise expected("a group's name or id", text)
    return text


STOP_SIGNAL = fields.ARGUMENT.then(_check_signal)
GROUPS = forms.set_of(fields.USER.then(_check_group))
OOM_KILL = forms.choice("container", "process")
